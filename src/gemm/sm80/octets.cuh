// Runs of eight elements in a row of a matrix of any strides and alignment: 16 bytes at a time where that is
// possible, and one by one elsewhere. Only the first `count` elements exist; the others read as zero.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/matrix.h"
#include "cuda/packed.cuh"

namespace turnout::gemm::sm80 {

inline constexpr int kOctet = 8;

struct Floats {
  float values[kOctet] = {};

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

// As loaded, so that several loads can be in flight before the first is used.
template <typename T>
struct Octet {
  static constexpr int kLength = cuda::kVectorLength<T>;
  static constexpr int kVectors = kOctet / kLength;
  uint4 vectors[kVectors] = {};

  __device__ __forceinline__ Floats floats() const {
    Floats result;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float values[kLength];
      cuda::unpack_vector<T>(vectors[v], values);
#pragma unroll
      for (int i = 0; i < kLength; ++i) result[v * kLength + i] = values[i];
    }
    return result;
  }
};

// The elements of an octet that starts at `col`, in a row of `width`.
__device__ __forceinline__ int octet_count(int64_t col, int64_t width) {
  return static_cast<int>(clamp<int64_t>(width - col, 0, kOctet));
}

__device__ __forceinline__ bool is_whole_octet(const void* first, int64_t stride, int count) {
  return count == kOctet && stride == 1 && reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0;
}

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// Up to a vector of elements, shifted in or out one at a time. Unrolled, these rare paths would be most of a
// kernel.
template <typename T>
__device__ __forceinline__ uint4 load_elements(const T* first, int64_t stride, int count) {
  __uint128_t bits = 0;
#pragma unroll 1
  for (int i = min(count, cuda::kVectorLength<T>) - 1; i >= 0; --i) {
    bits = bits << 8 * sizeof(T) | reinterpret_cast<const BitsOf<T>*>(first)[i * stride];
  }
  return bit_cast<uint4>(bits);
}

template <typename T>
__device__ __forceinline__ void store_elements(T* first, int64_t stride, int count, uint4 vector) {
  auto bits = bit_cast<__uint128_t>(vector);
#pragma unroll 1
  for (int i = 0; i < min(count, cuda::kVectorLength<T>); ++i, bits >>= 8 * sizeof(T)) {
    reinterpret_cast<BitsOf<T>*>(first)[i * stride] = static_cast<BitsOf<T>>(bits);
  }
}

template <typename T>
__device__ __forceinline__ Octet<T> load_octet(const Matrix& matrix, int64_t row, int64_t col, int count) {
  constexpr int kLength = Octet<T>::kLength;
  const T* first = matrix.at<T>(row, col);
  const int64_t stride = matrix.col_stride;
  Octet<T> octet;
  if (is_whole_octet(first, stride, count)) {
#pragma unroll
    for (int v = 0; v < Octet<T>::kVectors; ++v) octet.vectors[v] = reinterpret_cast<const uint4*>(first)[v];
  } else {
#pragma unroll
    for (int v = 0; v < Octet<T>::kVectors; ++v) {
      octet.vectors[v] = load_elements(first + v * kLength * stride, stride, count - v * kLength);
    }
  }
  return octet;
}

template <typename T>
__device__ __forceinline__ void store_octet(const Matrix& matrix, int64_t row, int64_t col, int count,
                                            const Floats& floats) {
  constexpr int kLength = Octet<T>::kLength;
  T* first = matrix.at<T>(row, col);
  const int64_t stride = matrix.col_stride;
#pragma unroll
  for (int v = 0; v < Octet<T>::kVectors; ++v) {
    float values[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = floats[v * kLength + i];
    const uint4 vector = cuda::pack_vector<T>(values);
    if (is_whole_octet(first, stride, count)) {
      reinterpret_cast<uint4*>(first)[v] = vector;
    } else {
      store_elements(first + v * kLength * stride, stride, count - v * kLength, vector);
    }
  }
}

// For a matrix of any float type.
__device__ __forceinline__ Floats load_floats(const Matrix& matrix, int64_t row, int64_t col, int count) {
  if (matrix.dtype == DType::kFloat32) return load_octet<float>(matrix, row, col, count).floats();
  if (matrix.dtype == DType::kBFloat16) return load_octet<BFloat16>(matrix, row, col, count).floats();
  return load_octet<Float16>(matrix, row, col, count).floats();
}

__device__ __forceinline__ void store_floats(const Matrix& matrix, int64_t row, int64_t col, int count,
                                             const Floats& floats) {
  if (matrix.dtype == DType::kFloat32) return store_octet<float>(matrix, row, col, count, floats);
  if (matrix.dtype == DType::kBFloat16) return store_octet<BFloat16>(matrix, row, col, count, floats);
  store_octet<Float16>(matrix, row, col, count, floats);
}

__device__ __forceinline__ Floats operator+(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) a[i] += b[i];
  return a;
}

}  // namespace turnout::gemm::sm80
