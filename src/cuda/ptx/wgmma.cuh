// Warpgroup matrix products (sm_90a).
#pragma once

#include <cstdint>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>
#include <type_traits>
#include <utility>

#include "core/narrow_floats.h"

namespace turnout::ptx {

namespace gmma = cute::SM90::GMMA;

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving uses of registers across the asynchronous instructions that share them.
template <typename T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) cute::warpgroup_fence_operand(value);
}

// An operand in 128-byte swizzled rows, in groups of 8 rows that lie `group_bytes` apart. `box_bytes` lie
// between 64-element runs of M or N when those are contiguous; with K contiguous it is not used.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, uint32_t box_bytes,
                                                      uint32_t group_bytes = 1024) {
  const uint64_t high_word = (uint64_t{1} << 62) | (uint64_t{group_bytes / 16} << 32);
  return high_word | (box_bytes / 16 << 16 | (address & 0x3FFFF) / 16);
}

template <typename Op, int kCount>
__device__ __forceinline__ void issue_wgmma(float (&accumulators)[kCount], uint64_t a, uint64_t b,
                                            bool accumulate) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Op::fma(a, b, accumulators[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kCount>());
}

// accumulators = A[64, 16] B[16, 2 * kCount], plus themselves if `accumulate`.
template <typename T, bool kAKMajor, bool kBKMajor, int kCount>
__device__ __forceinline__ void wgmma(float (&accumulators)[kCount], uint64_t a, uint64_t b,
                                      bool accumulate) {
  constexpr int kColumns = 2 * kCount;
  static_assert(kColumns == 128 || kColumns == 256);
  constexpr gmma::Major kA = kAKMajor ? gmma::Major::K : gmma::Major::MN;
  constexpr gmma::Major kB = kBKMajor ? gmma::Major::K : gmma::Major::MN;
  using BFloat16Op = std::conditional_t<kColumns == 256, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>,
                                        gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>>;
  using Float16Op = std::conditional_t<kColumns == 256, gmma::MMA_64x256x16_F32F16F16_SS<kA, kB>,
                                       gmma::MMA_64x128x16_F32F16F16_SS<kA, kB>>;
  issue_wgmma<std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Op, Float16Op>>(accumulators, a, b,
                                                                                      accumulate);
}

// The same with A in registers, as mma_m16n8k16 has it, and B contiguous along K. The registers are read
// until the product has been waited for.
template <typename T, int kCount>
__device__ __forceinline__ void wgmma_from_registers(float (&accumulators)[kCount], const uint32_t (&a)[4],
                                                     uint64_t b) {
  constexpr gmma::Major kK = gmma::Major::K;
  using BFloat16Ops =
      std::tuple<gmma::MMA_64x16x16_F32BF16BF16_RS<kK, kK>, gmma::MMA_64x32x16_F32BF16BF16_RS<kK, kK>,
                 gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kK>, gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kK>>;
  using Float16Ops =
      std::tuple<gmma::MMA_64x16x16_F32F16F16_RS<kK, kK>, gmma::MMA_64x32x16_F32F16F16_RS<kK, kK>,
                 gmma::MMA_64x64x16_F32F16F16_RS<kK, kK>, gmma::MMA_64x128x16_F32F16F16_RS<kK, kK>>;
  constexpr size_t kWhich = kCount / 16 - kCount / 64;  // of 8, 16, 32 or 64 accumulators
  using Op =
      std::tuple_element_t<kWhich, std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Ops, Float16Ops>>;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Op::fma(a[0], a[1], a[2], a[3], b, accumulators[kIndex]..., gmma::ScaleOut::One);
  }(std::make_integer_sequence<int, kCount>());
}

// The same for FP8's A[64, 32] B[32, 128], both contiguous along K.
template <typename A, typename B>
__device__ __forceinline__ void wgmma_fp8(float (&accumulators)[64], uint64_t a, uint64_t b,
                                          bool accumulate) {
  constexpr bool kBIsE4M3 = std::is_same_v<B, E4M3>;
  using E4M3Op = std::conditional_t<kBIsE4M3, gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>,
                                    gmma::MMA_64x128x32_F32E4M3E5M2_SS_TN<>>;
  using E5M2Op = std::conditional_t<kBIsE4M3, gmma::MMA_64x128x32_F32E5M2E4M3_SS_TN<>,
                                    gmma::MMA_64x128x32_F32E5M2E5M2_SS_TN<>>;
  issue_wgmma<std::conditional_t<std::is_same_v<A, E4M3>, E4M3Op, E5M2Op>>(accumulators, a, b, accumulate);
}

}  // namespace turnout::ptx
