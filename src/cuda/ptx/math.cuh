// Single instructions for which CUDA has no function.
#pragma once

#include <cstdint>

namespace turnout::ptx {

// count - (a < b), by the borrow of a subtraction.
__device__ __forceinline__ int decrement_if_less(int count, uint64_t a, uint64_t b) {
  asm("{ .reg .u64 difference; sub.cc.u64 difference, %1, %2; subc.u32 %0, %0, 0; }"
      : "+r"(count)
      : "l"(a), "l"(b));
  return count;
}

// The bits of `a` where the mask has ones, and those of `b` elsewhere. The compiler would merge this with a
// later mask, into more instructions.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(a), "r"(b));
  return bits;
}

// Within one unit in the last place, for a normal number whose reciprocal is normal.
__device__ __forceinline__ float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// The two low or high bytes, as a pair. Before sm_89 it takes several instructions.
__device__ __forceinline__ uint32_t float16_of_e4m3(uint32_t codes, bool high = false) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  uint16_t halves[2];  // a shift would cost an instruction
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(high ? halves[1] : halves[0]));
#else
  const uint32_t on_top = __byte_perm(codes, 0, high ? 0x3424 : 0x1404);
  const uint32_t magnitudes = on_top >> 1 & 0x3F803F80U;
  // Only NaN, which is all ones, carries into bit 14.
  const uint32_t small = (on_top & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5C005C00U));  // 256
#endif
  return pair;
}

}  // namespace turnout::ptx
