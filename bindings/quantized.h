// Binds a turnout_quantized argument. Operations are tables of flat fields, so the bound struct is the C one
// followed by the descriptor, whose fields appear as "<argument>_row_data" and so on.
#pragma once

#include <array>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "operations.h"
#include "quant/recipes.h"

namespace turnout::bindings {

// Adds the fields of a descriptor that lies `offset` bytes into the bound struct.
inline void add_quantized_fields(std::vector<Field>& fields, std::string_view argument, size_t offset) {
  using Args = turnout_quantized;
  static std::deque<std::string> names;
  for (Field member : {FIELD(format, names_in(quant::kFormats)),
                       FIELD(arrangement, {"whole", "batches", "interleaved", "splits"}),
                       FIELD(block_rows),
                       FIELD(block_cols),
                       FIELD(swizzled),
                       FIELD(hadamard),
                       FIELD(transposed),
                       FIELD(num_parts),
                       FIELD(rows),
                       FIELD(cols),
                       FIELD(offsets),
                       FIELD(row_data),
                       FIELD(row_scale),
                       FIELD(row_amax),
                       FIELD(row_multiplier),
                       FIELD(row_divisor),
                       FIELD(col_data),
                       FIELD(col_scale),
                       FIELD(col_amax),
                       FIELD(unsigned_hadamard),
                       FIELD(row_zero_point)}) {
    member.name = names.emplace_back(std::string(argument).append("_").append(member.name));
    member.offset += offset;
    fields.push_back(std::move(member));
  }
}

// An operation with one descriptor, which its field kMember points to.
template <typename Args, turnout_status (*kFunction)(const Args*, const turnout_context*),
          const turnout_quantized* Args::* kMember>
struct WithQuantized {
  Args args;
  turnout_quantized descriptor;

  static turnout_status call(const WithQuantized* given, const turnout_context* context) {
    WithQuantized bound = *given;
    bound.args.struct_size = sizeof(Args);
    bound.args.*kMember = &bound.descriptor;
    bound.descriptor.struct_size = sizeof(turnout_quantized);
    return kFunction(&bound.args, context);
  }

  // `argument` names kMember, and `fields` are the other members of Args.
  static bool define(std::string_view name, std::string_view argument, std::vector<Field> fields) {
    add_quantized_fields(fields, argument, offsetof(WithQuantized, descriptor));
    return bindings::define<WithQuantized, call>(name, std::move(fields));
  }
};

// An operation with optional descriptors. Each is passed on if it has the data of a copy.
template <typename Args, turnout_status (*kFunction)(const Args*, const turnout_context*),
          const turnout_quantized* Args::*... kMembers>
struct WithOptionalQuantized {
  static constexpr size_t kCount = sizeof...(kMembers);

  Args args;
  std::array<turnout_quantized, kCount> descriptors;

  static turnout_status call(const WithOptionalQuantized* given, const turnout_context* context) {
    WithOptionalQuantized bound = *given;
    bound.args.struct_size = sizeof(Args);
    turnout_quantized* descriptor = bound.descriptors.data();
    for (const auto member : {kMembers...}) {
      descriptor->struct_size = sizeof(turnout_quantized);
      if (descriptor->row_data != nullptr || descriptor->col_data != nullptr) bound.args.*member = descriptor;
      ++descriptor;
    }
    return kFunction(&bound.args, context);
  }

  // `arguments` name kMembers, and `fields` are the other members of Args.
  static bool define(std::string_view name, const std::array<std::string_view, kCount>& arguments,
                     std::vector<Field> fields) {
    for (size_t i = 0; i < kCount; ++i) {
      add_quantized_fields(fields, arguments[i],
                           offsetof(WithOptionalQuantized, descriptors) + i * sizeof(turnout_quantized));
    }
    return bindings::define<WithOptionalQuantized, call>(name, std::move(fields));
  }
};

template <typename Args>
Field recipe_field() {
  return FIELD(recipe, names_in(quant::kRecipes));
}

}  // namespace turnout::bindings
