// The C API as data: each operation's function and the fields of its argument struct, by name. The Python and
// XLA bindings fill structs from these tables, so a new operation needs an entry in ops/ and no binding code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "turnout/turnout.h"

namespace turnout::bindings {

enum class FieldKind : uint8_t {
  kTensor,     // const DLTensor*
  kInt32,      // flags too
  kInt64,      // or uint64_t
  kFloat,      // float
  kChoice,     // an enum, given by the name of its value
  kInt64List,  // const int64_t* in host memory, directly followed by its int64_t length
};

struct Field {
  std::string_view name;
  FieldKind kind;
  size_t offset;
  std::vector<std::string_view> choices;  // in the order of the enum
};

inline constexpr size_t kMaxArgsBytes = 1024;

struct Operation {
  std::string_view name;  // without "turnout_"
  turnout_status (*function)(const void* args, const turnout_context* context);
  size_t args_bytes;
  std::vector<Field> fields;
  std::unordered_map<std::string_view, size_t> places;  // in `fields`, by name
};

inline std::vector<Operation>& operations() {
  static std::vector<Operation> all;
  return all;
}

template <typename Args, typename Member>
Field field(std::string_view name, Member Args::* member, std::vector<std::string_view> choices = {}) {
  static const Args kProbe{};
  const auto offset = static_cast<size_t>(reinterpret_cast<const char*>(&(kProbe.*member)) -
                                          reinterpret_cast<const char*>(&kProbe));
  constexpr FieldKind kKind = [] {
    if constexpr (std::is_same_v<Member, const DLTensor*>) {
      return FieldKind::kTensor;
    } else if constexpr (std::is_same_v<Member, const int64_t*>) {
      return FieldKind::kInt64List;
    } else if constexpr (std::is_same_v<Member, float>) {
      return FieldKind::kFloat;
    } else if constexpr (std::is_enum_v<Member>) {
      return FieldKind::kChoice;
    } else {
      static_assert(std::is_integral_v<Member> && sizeof(Member) >= 4);
      return sizeof(Member) == 8 ? FieldKind::kInt64 : FieldKind::kInt32;
    }
  }();
  return {name, kKind, offset, std::move(choices)};
}

// The choices of an enum, from the library's own table.
std::vector<std::string_view> names_in(const auto& table) {
  std::vector<std::string_view> names;
  names.reserve(table.size());
  for (const auto& entry : table) names.emplace_back(entry.name);
  return names;
}

// Returns true, so that the initializer of a static can register an operation.
template <typename Args, turnout_status (*kFunction)(const Args*, const turnout_context*)>
bool define(std::string_view name, std::vector<Field> fields) {
  static_assert(sizeof(Args) <= kMaxArgsBytes);
  const auto function = [](const void* args, const turnout_context* context) {
    return kFunction(static_cast<const Args*>(args), context);
  };
  Operation& operation =
      operations().emplace_back(Operation{name, function, sizeof(Args), std::move(fields), {}});
  for (size_t place = 0; place < operation.fields.size(); ++place)
    operation.places[operation.fields[place].name] = place;
  return true;
}

}  // namespace turnout::bindings

// A field of the struct named Args, under its own name. An enum's names follow.
#define FIELD(name, ...) field(#name, &Args::name __VA_OPT__(, ) __VA_ARGS__)
