// The argument of the Hopper kernel, and its instantiations.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/tensor_map.h"
#include "gemm/kept_range.h"
#include "gemm/problem.h"
#include "gemm/sm90/tiling.h"

namespace turnout::gemm::sm90 {

struct Params {
  cuda::TensorMap a_map;                  // ragged; unused when A is gathered
  std::array<cuda::TensorMap, 2> b_maps;  // the weights, or in a wgrad one ragged map

  GroupTable groups;
  Tiling tiling;
  int32_t fixed;  // K of one weight in an fprop or a dgrad, M in a wgrad
  int32_t n;      // accumulator columns
  // Two weights either continue each other along K, or give gate and up columns in alternate runs of 64.
  bool split_k;
  bool paired_gates;
  int32_t gate_columns;  // 0 unless they are paired
  bool zero_fill;
  bool accumulate;
  bool whole_lines;  // of the weights

  Matrix gathered;  // the source of A, if its rows are gathered
  RowSlots slots;

  MatrixStack out;  // except in a wgrad, it is one matrix at stride 0
  Matrix bias;
  bool bias_in_vectors;  // there is one, of the operands' 16-bit type and in aligned rows
  Activation activation;
  Matrix preactivation;
  Matrix grad_preactivation;
  float* dots;
  int32_t second_chunk;  // how far behind eight gates their ups lie, or the next eight values that alternate

  // Scaled products. To the scheduler and the loader, two FP8 values are one 16-bit element.
  bool scaled;
  bool column_scales;  // B has a scale for each column, rather than for each 128
  Scales a_scales;
  Scales b_scales;  // or the factors of a product that is not scaled
  const int32_t* first_blocks;
  KeptRange kept_range;
  uint32_t
      awaited_squares;      // of each group's weights, if the kernel before this one is still quantizing them
  cuda::TensorMap out_map;  // for 16-bit results, in boxes of one warp's rows

  // An adapter's term takes further stages, after a tile's own steps. Its B is contiguous along N.
  int32_t adapter_steps;
  int32_t adapter_rank;
  cuda::TensorMap adapter_a_map;  // ragged
  cuda::TensorMap adapter_b_map;  // in boxes of adapter_box_rows()

  TURNOUT_HOST_DEVICE int32_t adapter_box_rows() const { return min_of(adapter_rank, kTileK); }
};

// Each is instantiated for BFloat16 and Float16. `k_major` says that the weights are contiguous along `in`.
template <typename T>
void launch_fprop_or_dgrad(void* stream, const Params& params, Finish finish, bool k_major);
template <typename T>
void launch_wgrad(void* stream, const Params& params);
template <typename T>
void launch_chain(void* stream, const Params& first, const Params& second, bool k_major);

// `a` and `b` are the operands' types. FP8 operands are contiguous along K.
void launch_scaled_fprop_or_dgrad(void* stream, const Params& params, DType a, DType b, bool k_major);
void launch_scaled_wgrad(void* stream, const Params& params, DType a, DType b);

}  // namespace turnout::gemm::sm90
