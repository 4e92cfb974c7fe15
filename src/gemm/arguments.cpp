#include "gemm/arguments.h"

#include <vector>

namespace turnout::gemm {
namespace {

Tensor shape_alone(std::vector<int64_t> shape, DType dtype, const char* name) {
  const DLDataType type{static_cast<uint8_t>(dtype == DType::kBFloat16 ? kDLBfloat : kDLFloat),
                        static_cast<uint8_t>(8 * size_of(dtype)), 1};
  return {{.ndim = static_cast<int32_t>(shape.size()), .dtype = type, .shape = shape.data()}, name};
}

quant::Descriptor read_descriptor(Call& call, const OperandFields& fields) {
  require(fields.tensor == nullptr, "one of ", fields.name, " and ", fields.quantized_name,
          " must be left out, got both");
  return {call, fields.quantized, fields.quantized_name, quant::Access::kRead};
}

}  // namespace

OperandArgument read_weight(Call& call, const OperandFields& fields, DType dtype, bool input_gradient) {
  if (fields.quantized == nullptr) return {call.input(fields.tensor, fields.name)};
  const quant::Descriptor descriptor = read_descriptor(call, fields);
  const quant::QuantizedTensor& stored = descriptor.tensor();
  require(descriptor.arrangement() == TURNOUT_ARRANGEMENT_BATCHES, fields.quantized_name,
          " must be arranged as batches, one for each group, got arrangement ", descriptor.arrangement());
  require(stored.row.present, fields.quantized_name, " must have a row-wise copy, got only the other");
  if (input_gradient) {
    require(!descriptor.transposed(), fields.quantized_name,
            " must not be transposed for the input gradient, got one that is");
    return {shape_alone({stored.parts, stored.rows, stored.cols}, dtype, fields.name), stored};
  }
  require(descriptor.transposed(), fields.quantized_name,
          " must have its blocks along `in`, as a transposed [groups, out, in] has, got blocks along `out`");
  return {shape_alone({stored.parts, stored.cols, stored.rows}, dtype, fields.name), stored};
}

quant::QuantizedTensor read_ready_weight(Call& call, const OperandFields& fields, const Recipe& recipe,
                                         const std::array<int64_t, 3>& shape) {
  const OperandArgument ready = read_weight(
      call, {nullptr, fields.quantized, fields.quantized_name, fields.quantized_name}, DType::kBFloat16);
  ready.tensor.expect_shape({shape[0], shape[1], shape[2]});
  const quant::QuantizedTensor& stored = *ready.if_quantized();
  require(recipe.rules && stored.format == recipe.rules->weights && stored.col.present && !stored.hadamard,
          "beside ", fields.name, ", ", fields.quantized_name,
          " must have both copies in the recipe's format, got others");
  return stored;
}

OperandArgument read_splits(Call& call, const OperandFields& fields, DType dtype,
                            std::optional<quant::Descriptor>& descriptor) {
  if (fields.quantized == nullptr) return {call.input(fields.tensor, fields.name)};
  const quant::QuantizedTensor& stored = descriptor.emplace(read_descriptor(call, fields)).tensor();
  require(stored.is_split, fields.quantized_name, " must be arranged as splits, got arrangement ",
          descriptor->arrangement());
  require(stored.row.present, fields.quantized_name, " must have a row-wise copy, got only the other");
  return {shape_alone({stored.rows, stored.cols}, dtype, fields.name), stored};
}

Recipe read_recipe(Call& call, const turnout_recipe& recipe, uint32_t options, uint64_t seed,
                   const DLTensor* seed_tensor) {
  const auto index = bit_cast<uint32_t>(recipe);
  require(index < quant::kRecipes.size(), "recipe must be a turnout_recipe, got ", index);
  const quant::RecipeDefinition& rules = quant::kRecipes.at(index);
  require((options & ~rules.options) == 0, "recipe_options must be among the flags ", rules.options,
          " of recipe ", rules.name, ", got ", options);
  return {index > 0 ? std::optional(rules.with(options)) : std::nullopt,
          quant::read_seed(call, seed, seed_tensor)};
}

}  // namespace turnout::gemm
