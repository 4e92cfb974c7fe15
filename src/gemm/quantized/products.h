// The grouped products on operands that are quantized, or that a recipe quantizes first. They are composed of
// the other products and the quantizers, in the same way on every backend.
#pragma once

#include "core/stage.h"
#include "gemm/products.h"
#include "gemm/quantized/recipe.h"

namespace turnout::gemm {

// What is quantized in a RowProduct. Where an operand is given here, the product has only its shape and T.
struct Quantization {
  Recipe recipe;  // for the operands that are not quantized yet
  // x is a gradient, and quantized weights are stored as [in, out] instead of [out, in].
  bool input_gradient = false;
  const quant::QuantizedTensor* x = nullptr;  // splits
  const quant::QuantizedTensor* w = nullptr;  // a part for each group
  const quant::QuantizedTensor* second_w = nullptr;

  explicit operator bool() const { return recipe || x != nullptr || w != nullptr; }
};

// Whether a product of these groups, with x of `dtype`, may set `gather`.
bool can_gather(const Queue& queue, const GroupTable& groups, DType dtype, bool batch_invariant,
                const Quantization& quantization);

// With nothing quantized, this is the plain product.
void multiply(Stage stage, const RowProduct& product, const Quantization& quantization);
void multiply(const Stage& stage, const RowProductChain& chain, const Quantization& first,
              const Quantization& second);

enum class Gathered : uint8_t { kNeither, kX, kGrad };

// out[g] = x[rows of g]^T grad[rows of g]: from the column-wise copies of a recipe, or with none the plain
// product.
struct WeightGradient {
  Recipe recipe;
  GroupTable groups;
  Matrix x;     // [rows, in]
  Matrix grad;  // [rows, out], of x's type
  // Which of the two has a row for each token instead. With a recipe, neither.
  Gathered gathered = Gathered::kNeither;
  RowSlots slots;
  MatrixStack out;       // optional, for the first columns of `grad`
  MatrixStack last_out;  // optional, for its last columns
  bool accumulate = false;
};

void multiply(Stage stage, const WeightGradient& product);

}  // namespace turnout::gemm
