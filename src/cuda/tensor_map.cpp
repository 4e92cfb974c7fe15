#include "cuda/tensor_map.h"

#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>

#include "core/error.h"
#include "cuda/check.h"

namespace turnout::cuda {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int64_t kMaxStrideBytes = int64_t{1} << 32;

PFN_cuTensorMapEncodeTiled_v12000 driver_encoder() {
  static void* const function = driver_function("cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// The first axis is contiguous, and `steps` are those of the others, in elements.
template <size_t kRank>
TensorMap encode(const Matrix& first, int box_rows, const std::array<int64_t, kRank>& axes,
                 const std::array<int64_t, kRank - 1>& steps, int box_columns = kBoxSide) {
  std::array<cuuint64_t, kRank> lengths{};
  std::array<cuuint64_t, kRank - 1> strides{};
  std::ranges::copy(axes, lengths.begin());
  std::ranges::transform(steps, strides.begin(), [](int64_t step) { return step * kElementBytes; });
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(box_columns), static_cast<cuuint32_t>(box_rows),
                                      1, 1};
  const std::array<cuuint32_t, 4> every_element{1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult result =
      driver_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, first.data, lengths.data(),
                       strides.data(), box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                       box_columns == kBoxSide ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fail(TURNOUT_DEVICE_ERROR, "the driver refused a tensor map of ", first.rows, " x ", first.cols,
         " with error ", static_cast<int>(result));
  }
  return bit_cast<TensorMap>(map);
}

}  // namespace

bool is_mappable(const Matrix& matrix) {
  return size_of(matrix.dtype) == kElementBytes && matrix.rows_aligned() && matrix.rows > 0 &&
         matrix.cols > 0 && matrix.rows <= kMaxMapLength && matrix.cols <= kMaxMapLength &&
         matrix.row_stride >= matrix.cols && matrix.row_stride * kElementBytes < kMaxStrideBytes;
}

bool is_mappable(const MatrixStack& stack) {
  return is_mappable(stack.first) && stack.count > 0 && stack.stride > 0 &&
         stack.stride * kElementBytes % 16 == 0 && stack.stride * kElementBytes < (int64_t{1} << 40);
}

bool has_whole_lines(const MatrixStack& stack) {
  constexpr int kLineBytes = kBoxSide * kElementBytes;
  return stack.first.rows_aligned(kLineBytes) && stack.stride * kElementBytes % kLineBytes == 0;
}

TensorMap map_stack(const MatrixStack& stack, int box_rows, int box_columns) {
  return encode<3>(stack.first, box_rows, {stack.first.cols, stack.first.rows, stack.count},
                   {stack.first.row_stride, stack.stride}, box_columns);
}

TensorMap map_ragged_rows(const Matrix& matrix, int box_rows) {
  constexpr int64_t kUnbounded = 0x7FFF0000;
  constexpr int64_t kWrap = int64_t{1} << 34;  // kRaggedExtent of these make 2^64
  const int64_t row = matrix.row_stride;
  return encode<4>(matrix, box_rows, {matrix.cols, kRaggedExtent, kUnbounded, kUnbounded},
                   {row, row, kWrap - row});
}

}  // namespace turnout::cuda
