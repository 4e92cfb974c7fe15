// The checks of the arguments that say what is quantized in a product.
#pragma once

#include <array>
#include <optional>

#include "core/call.h"
#include "gemm/quantizer.h"
#include "quant/descriptor.h"

namespace turnout::gemm {

// An operand that comes as a tensor or quantized. If quantized, `tensor` has its shape and no data.
struct OperandArgument {
  Tensor tensor;
  std::optional<quant::QuantizedTensor> quantized;
  // Beside a weight's values: both of the recipe's copies, with a pair's gate in them too.
  std::optional<quant::QuantizedTensor> ready;

  // A weight's parts are stored [out, in], which a dgrad reads as they are.
  Operand as_weights(Kind kind) const {
    return {.data = tensor.stack(), .quantized = if_quantized(), .transposed = kind == Kind::kFprop};
  }
  Operand as_rows() const { return {.data = {tensor.matrix(), 1, 0}, .quantized = if_quantized()}; }
  const quant::QuantizedTensor* if_quantized() const { return quantized ? &*quantized : nullptr; }
};

// The two fields for one operand.
struct OperandFields {
  const DLTensor* tensor;
  const turnout_quantized* quantized;
  const char* name;
  const char* quantized_name;

  explicit operator bool() const { return tensor != nullptr || quantized != nullptr; }
};

// A quantized operand stands for values of `dtype`.
OperandArgument read_weight(Call& call, const OperandFields& fields, DType dtype,
                            bool input_gradient = false);
// For OperandArgument::ready, of a weight of the given shape, [groups, in, out].
quant::QuantizedTensor read_ready_weight(Call& call, const OperandFields& fields, const Recipe& recipe,
                                         const std::array<int64_t, 3>& shape);
// Check its offsets after Call::ready(), with the descriptor that is left in `descriptor`.
OperandArgument read_splits(Call& call, const OperandFields& fields, DType dtype,
                            std::optional<quant::Descriptor>& descriptor);

Recipe read_recipe(Call& call, const turnout_recipe& recipe, uint32_t options, uint64_t seed,
                   const DLTensor* seed_tensor);

}  // namespace turnout::gemm
