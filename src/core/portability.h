// Markers for code that both backends compile.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TURNOUT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TURNOUT_HOST_DEVICE inline __attribute__((always_inline))
#endif

// Before a short loop over an array that must stay in registers on the device.
#ifdef __CUDA_ARCH__
#define TURNOUT_UNROLL _Pragma("unroll")
#else
#define TURNOUT_UNROLL
#endif

// Compiles a CPU loop for AVX-512, AVX2 and the baseline; the loader picks one.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__CUDACC__)
#define TURNOUT_CPU_CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define TURNOUT_CPU_CLONES
#endif

namespace turnout {

template <typename T>
TURNOUT_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename T>
TURNOUT_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <typename T>
TURNOUT_HOST_DEVICE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TURNOUT_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

// NaN passes through.
template <typename T>
TURNOUT_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

template <typename To, typename From>
TURNOUT_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace turnout
