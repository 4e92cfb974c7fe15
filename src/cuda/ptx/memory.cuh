// Vector accesses by 32-bit shared address, and hints to the caches.
#pragma once

#include <cstdint>

namespace turnout::ptx {

__device__ __forceinline__ uint4 ld_shared_v4(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ uint2 ld_shared_v2(uint32_t address) {
  uint2 value;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "r"(address) : "memory");
  return value;
}

// An unsigned value of up to 32 bits.
template <typename T>
__device__ __forceinline__ uint32_t ld_shared(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(value) : "r"(address), "n"(8 * sizeof(T)) : "memory");
  return value;
}

__device__ __forceinline__ float ld_shared_f32(uint32_t address) {
  return __uint_as_float(ld_shared<uint32_t>(address));
}

__device__ __forceinline__ void st_shared_v2(uint32_t address, float2 value) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(value.x), "f"(value.y) : "memory");
}

__device__ __forceinline__ uint64_t mul_wide(uint32_t row, uint32_t row_bytes) {
  uint64_t offset;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(row_bytes));
  return offset;
}

__device__ __forceinline__ const void* mad_wide(uint32_t row, uint32_t row_bytes, const void* start) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(start) : "r"(row), "r"(row_bytes));
  return start;
}

// Copies 16 bytes, or zeros, and has L2 fetch the 256 bytes around them.
__device__ __forceinline__ void cp_async_or_zero(uint32_t target, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred zero; setp.eq.u32 zero, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zero; "
      "}" ::"r"(target),
      "l"(source), "r"(uint32_t{exists})
      : "memory");
}

// These take a predicate where the compiler would branch.
__device__ __forceinline__ void cp_async_or_zero_if(bool condition, uint32_t target, const void* source,
                                                    bool exists) {
  asm volatile(
      "{ .reg .pred p, zero; setp.ne.u32 p, %3, 0; setp.eq.u32 zero, %2, 0; "
      "@p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zero; }" ::"r"(target),
      "l"(source), "r"(uint32_t{exists}), "r"(uint32_t{condition})
      : "memory");
}

__device__ __forceinline__ void cp_async_word_if(bool condition, uint32_t target, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global.L2::256B [%0], [%1], 4; }" ::"r"(
          target),
      "l"(source), "r"(uint32_t{condition})
      : "memory");
}

__device__ __forceinline__ void prefetch_l2_if(bool condition, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(uint32_t{condition}));
}

__device__ __forceinline__ void ld_streaming_if(bool condition, const void* address, uint4& to) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
               : "l"(address), "r"(uint32_t{condition}));
}

__device__ __forceinline__ void st_streaming_if(bool condition, void* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.cs.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(value.x),
      "r"(value.y), "r"(value.z), "r"(value.w), "l"(address), "r"(uint32_t{condition}));
}

// An unsigned value of up to 32 bits, or else `otherwise`. L2 fetches its whole line.
template <typename T>
__device__ __forceinline__ uint32_t ld_constant_if(bool condition, const void* address,
                                                   uint32_t otherwise = 0) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.L2::128B.u%3 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(address), "r"(uint32_t{condition}), "n"(8 * sizeof(T)));
  return otherwise;
}

__device__ __forceinline__ uint2 ld_constant_v2_if(bool condition, const void* address) {
  uint2 value{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(value.x), "+r"(value.y)
               : "l"(address), "r"(uint32_t{condition}));
  return value;
}

template <typename T>
__device__ __forceinline__ void st_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.u%2 [%0], %1;" ::"r"(address), "r"(value), "n"(8 * sizeof(T)) : "memory");
}

__device__ __forceinline__ void st_shared_f32(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

}  // namespace turnout::ptx
