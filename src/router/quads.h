// Rows of floats, read and written four columns at a time: a quad is one access if its row is aligned.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "router/team.h"

namespace turnout::router {

inline constexpr int kQuad = 4;

template <typename T>
struct alignas(kQuad * sizeof(T)) Quad {
  T values[kQuad];  // NOLINT(modernize-avoid-c-arrays): std::array is not device code
  TURNOUT_HOST_DEVICE T& operator[](int i) { return values[i]; }
  TURNOUT_HOST_DEVICE const T& operator[](int i) const { return values[i]; }
};

struct Rows : Matrix {
  bool whole_quads = false;  // aligned, and a multiple of four long

  Rows() = default;
  explicit Rows(const Matrix& matrix)
      : Matrix(matrix), whole_quads(cols % kQuad == 0 && rows_aligned(kQuad * size_of(dtype))) {}

  TURNOUT_HOST_DEVICE int width() const { return static_cast<int>(cols); }

  TURNOUT_HOST_DEVICE int row_bytes() const { return width() * (dtype == DType::kFloat32 ? 4 : 2); }

  // Columns past the end read as zero.
  template <typename T>
  TURNOUT_HOST_DEVICE Quad<T> load_as(int64_t row, int col) const {
#ifdef __CUDA_ARCH__
    if (whole_quads)
      return *reinterpret_cast<const Quad<T>*>(static_cast<const T*>(data) + row * row_stride + col);
#endif
    Quad<T> quad{};
    for (int i = 0; i < kQuad; ++i) {
      if (col + i < width()) quad[i] = *at<T>(row, col + i);
    }
    return quad;
  }

  template <typename T>
  TURNOUT_HOST_DEVICE void store_as(int64_t row, int col, const Quad<float>& values) const {
    Quad<T> quad{};
    for (int i = 0; i < kQuad; ++i) quad[i] = from_float<T>(values[i]);
    T* target = static_cast<T*>(data) + row * row_stride + col;
#ifdef __CUDA_ARCH__
    if (whole_quads) {
      *reinterpret_cast<Quad<T>*>(target) = quad;
      return;
    }
#endif
    for (int i = 0; i < kQuad; ++i) {
      if (col + i < width()) target[i] = quad[i];
    }
  }

  TURNOUT_HOST_DEVICE Quad<float> load(int64_t row, int col) const {
    if (dtype == DType::kFloat32) return load_as<float>(row, col);
    return dtype == DType::kBFloat16 ? to_floats(load_as<BFloat16>(row, col))
                                     : to_floats(load_as<Float16>(row, col));
  }

  // For the integer types and float64 too.
  TURNOUT_HOST_DEVICE Quad<float> load_counts(int64_t row, int col) const {
    if (dtype == DType::kInt32) return to_floats(load_as<int32_t>(row, col));
    if (dtype == DType::kInt64) return to_floats(load_as<int64_t>(row, col));
    if (dtype == DType::kInt16) return to_floats(load_as<int16_t>(row, col));
    return dtype == DType::kFloat64 ? to_floats(load_as<double>(row, col)) : load(row, col);
  }

  // The rows are contiguous.
  TURNOUT_HOST_DEVICE void store(int64_t row, int col, const Quad<float>& values) const {
    if (dtype == DType::kFloat32) return store_as<float>(row, col, values);
    if (dtype == DType::kBFloat16) return store_as<BFloat16>(row, col, values);
    store_as<Float16>(row, col, values);
  }

  template <typename T>
  TURNOUT_HOST_DEVICE static Quad<float> to_floats(const Quad<T>& quad) {
    Quad<float> result{};
    for (int i = 0; i < kQuad; ++i) {
      if constexpr (std::is_arithmetic_v<T>) {
        result[i] = static_cast<float>(quad[i]);
      } else {
        result[i] = to_float(quad[i]);
      }
    }
    return result;
  }
};

// Calls `body(col)` for the quads that are this lane's.
template <typename Team, typename Body>
TURNOUT_HOST_DEVICE void each_quad(const Team& team, const Rows& rows, const Body& body) {
  TURNOUT_ROLLED
  for (int col = team.lane * kQuad; col < rows.width(); col += team.width * kQuad) body(col);
}

// Calls `body(col, value)` for this lane's part of a row.
template <typename Team, typename Body>
TURNOUT_HOST_DEVICE void each_value(const Team& team, const Rows& rows, int64_t row, const Body& body) {
  each_quad(team, rows, [&](int col) {
    const Quad<float> quad = rows.load(row, col);
    for (int i = 0; i < kQuad; ++i) {
      if (col + i < rows.width()) body(col + i, quad[i]);
    }
  });
}

// to[row] = value(from[row]), element by element.
template <typename Team, typename Value>
TURNOUT_HOST_DEVICE void map_row(const Team& team, const Rows& from, const Rows& to, int64_t row,
                                 const Value& value) {
  each_quad(team, from, [&](int col) {
    Quad<float> quad = from.load(row, col);
    for (int i = 0; i < kQuad; ++i) quad[i] = value(quad[i]);
    to.store(row, col, quad);
  });
}

TURNOUT_HOST_DEVICE void store_one(void* packed, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(packed)[index] = value;
  } else {
    static_cast<uint16_t*>(packed)[index] =
        dtype == DType::kBFloat16 ? from_float<BFloat16>(value).bits : from_float<Float16>(value).bits;
  }
}

// Of a packed matrix with rows of so many bytes.
template <typename Team>
TURNOUT_HOST_DEVICE void clear_row(const Team& team, void* packed, int bytes, int64_t row) {
  char* first = static_cast<char*>(packed) + row * bytes;
#ifdef __CUDA_ARCH__
  const auto fill = [&](auto zero) {
    constexpr int kSize = sizeof(zero);
    TURNOUT_ROLLED
    for (int at = team.lane * kSize; at < bytes; at += team.width * kSize) {
      *reinterpret_cast<decltype(zero)*>(first + at) = zero;
    }
  };
  const uint32_t low_bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(packed)) | bytes;
  if (low_bits % 16 == 0) return fill(uint4{});
  if (low_bits % 4 == 0) return fill(uint32_t{});
  fill(uint8_t{});
#else
  static_cast<void>(team);
  __builtin_memset(first, 0, bytes);
#endif
}

}  // namespace turnout::router
