// Random bits for stochastic rounding. They follow from a seed and a position, so all backends draw the same.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "quant/words.h"

namespace turnout::quant {

// A number that the host knows, plus an optional one in device memory.
struct Seed {
  uint64_t host = 0;
  const void* device = nullptr;
  DType dtype = DType::kInt64;

  TURNOUT_HOST_DEVICE uint64_t load() const {
    if (device == nullptr) return host;
    if (dtype == DType::kInt32) return host + *static_cast<const int32_t*>(device);
    if (dtype == DType::kUInt32) return host + *static_cast<const uint32_t*>(device);
    return host + *static_cast<const uint64_t*>(device);
  }
};

// From a 64-bit product by a constant, ptxas would keep the addition of a zero.
TURNOUT_HOST_DEVICE uint64_t whole_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return uint64_t{__umulhi(a, b)} << 32 | a * b;
#else
  return uint64_t{a} * b;
#endif
}

// Philox4x32-10.
TURNOUT_HOST_DEVICE Words<16> philox(Words<16> counter, uint64_t key) {
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  TURNOUT_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = whole_product(counter.words[0], 0xD2511F53U);
    const uint64_t second = whole_product(counter.words[2], 0xCD9E8D57U);
    counter = {
        {static_cast<uint32_t>(second >> 32) ^ counter.words[1] ^ low_key, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ counter.words[3] ^ high_key, static_cast<uint32_t>(first)}};
    low_key += 0x9E3779B9U;
    high_key += 0xBB67AE85U;
  }
  return counter;
}

}  // namespace turnout::quant
