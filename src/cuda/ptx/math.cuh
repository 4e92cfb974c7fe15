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

}  // namespace turnout::ptx
