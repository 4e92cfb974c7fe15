// The unchecked views that backends and kernels take. Strides are in elements.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace turnout {

// A vector is a matrix of one column. An optional matrix that was left out has no data.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  DType dtype = DType::kFloat32;

  static Matrix packed(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {data, rows, cols, cols, 1, dtype};
  }

  TURNOUT_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <typename T>
  TURNOUT_HOST_DEVICE T* at(int64_t row, int64_t col = 0) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }

  // For ids and sizes: int32 or int64.
  TURNOUT_HOST_DEVICE int64_t load_index(int64_t row, int64_t col = 0) const {
    return dtype == DType::kInt64 ? *at<int64_t>(row, col) : *at<int32_t>(row, col);
  }

  // For any float type, where one branch per element does not matter.
  TURNOUT_HOST_DEVICE float load_float(int64_t row, int64_t col = 0) const {
    if (dtype == DType::kFloat32) return *at<float>(row, col);
    if (dtype == DType::kBFloat16) return to_float(*at<BFloat16>(row, col));
    if (dtype == DType::kFloat16) return to_float(*at<Float16>(row, col));
    return static_cast<float>(*at<double>(row, col));
  }

  TURNOUT_HOST_DEVICE void store_float(int64_t row, int64_t col, float value) const {
    if (dtype == DType::kFloat32) {
      *at<float>(row, col) = value;
    } else if (dtype == DType::kBFloat16) {
      *at<BFloat16>(row, col) = from_float<BFloat16>(value);
    } else if (dtype == DType::kFloat16) {
      *at<Float16>(row, col) = from_float<Float16>(value);
    } else {
      *at<double>(row, col) = value;
    }
  }

  TURNOUT_HOST_DEVICE Matrix transposed() const { return {data, cols, rows, col_stride, row_stride, dtype}; }

  TURNOUT_HOST_DEVICE Matrix advanced(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(dtype), rows, cols, row_stride, col_stride, dtype};
  }

  TURNOUT_HOST_DEVICE Matrix columns(int64_t first, int64_t count) const {
    Matrix part = advanced(first * col_stride);
    part.cols = count;
    return part;
  }

  // Of an optional matrix too.
  TURNOUT_HOST_DEVICE Matrix row_range(int64_t first, int64_t count) const {
    return data != nullptr ? transposed().columns(first, count).transposed() : *this;
  }

  // Whether every row is contiguous and starts on a multiple of `bytes`.
  TURNOUT_HOST_DEVICE bool rows_aligned(int bytes = 16) const {
    return col_stride == 1 && reinterpret_cast<uintptr_t>(data) % bytes == 0 &&
           row_stride * size_of(dtype) % bytes == 0;
  }
};

// Matrices of one shape at a fixed distance: the weights of all groups.
struct MatrixStack {
  Matrix first;
  int64_t count = 0;
  int64_t stride = 0;

  TURNOUT_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(first); }
  TURNOUT_HOST_DEVICE Matrix operator[](int64_t index) const { return first.advanced(index * stride); }
  MatrixStack transposed() const { return {first.transposed(), count, stride}; }
  MatrixStack columns(int64_t begin, int64_t cols) const {
    return {first.columns(begin, cols), count, stride};
  }
};

// An integer that the host knows, plus an optional one in device memory.
struct DeviceScalar {
  int64_t host = 0;
  const void* device = nullptr;
  bool is_int64 = false;

  // Saturates far outside any real range, so that sums and differences of these cannot overflow.
  TURNOUT_HOST_DEVICE int64_t load() const {
    constexpr int64_t kBound = int64_t{1} << 60;
    int64_t stored = 0;
    if (device != nullptr) {
      stored = is_int64 ? *static_cast<const int64_t*>(device) : *static_cast<const int32_t*>(device);
    }
    return clamp(host, -kBound, kBound) + clamp(stored, -kBound, kBound);
  }
};

}  // namespace turnout
