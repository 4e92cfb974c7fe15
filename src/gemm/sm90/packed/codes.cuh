// A weight's codes, as Hopper's packed kernels load them.
#pragma once

#include "cuda/tensor_map.h"
#include "gemm/device/packed/scales.cuh"

namespace turnout::gemm::packed {

// To a tensor map, two bytes of codes are one element.
inline MatrixStack codes_in_pairs(const quant::QuantizedTensor& weight) {
  const MatrixStack& codes = weight.row.codes;
  const Matrix first{codes.first.data,           weight.rows, weight.format.code_bytes(weight.cols) / 2,
                     codes.first.row_stride / 2, 1,           DType::kBFloat16};
  return {first, weight.parts, codes.stride / 2};
}

inline bool is_loadable(const quant::QuantizedTensor& weight) {
  return cuda::is_mappable(codes_in_pairs(weight)) && are_near(weight);
}

}  // namespace turnout::gemm::packed
