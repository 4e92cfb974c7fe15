// The quantized copies of sorted rows that the fused FP8 layer multiplies, and the sums of such rows.
#pragma once

#include "experts/sorted_rows.h"
#include "gemm/fallback/quantizing.h"
#include "quant/block_copies.h"

namespace turnout::experts {

// Packed rows of `dtype`. If they are codes, their scales follow them.
Matrix take_rows(Stage& stage, DType dtype, int64_t rows, int64_t width);

inline gemm::Operand scaled_rows(const Matrix& codes) {
  return {.data = {codes, 1, 0}, .scales = {.values = {quant::scales_behind(codes), 1, 0}}};
}

// From the bfloat16 rows of the groups.
void quantize_rows(const Stage& stage, const gemm::GroupTable& groups, const Matrix& values,
                   const Matrix& codes);

// Quantizes each token once, as the rows of `product`. Its loader gathers the codes, or else each token's go
// to the rows of all its slots.
void quantize_tokens(Stage& stage, const SortedRows& sorted, const Matrix& tokens, DType dtype,
                     gemm::Problem& product);

// The groups in bands of 128 rows, along which a wgrad's blocks run.
class Bands {
 public:
  Bands(Stage& stage, const SortedRows& sorted);

  const int32_t* first_bands() const { return first_bands_; }
  // The column-wise copy of bfloat16 rows, which may be gathered, or of a row-wise copy.
  gemm::Operand quantize_columns(Stage& stage, const gemm::Operand& rows, DType dtype) const;
  // Runs the epilogue that gives dH, and sums each group's rows of that before they are quantized.
  void differentiate_and_sum(Stage stage, const gemm::DeferredEpilogue& deferred, const Matrix& out) const;

 private:
  const SortedRows& sorted_;
  int32_t count_;
  quant::Band* bands_;
  int32_t* first_bands_;
};

}  // namespace turnout::experts
