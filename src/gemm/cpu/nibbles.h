// Loops over 4-bit codes. A code and its block's 8-bit scale have 16 x 256 values between them, so
// dequantizing is a look-up, which AVX-512 and AVX2 do with a permutation.
#pragma once

#include <array>
#include <span>

#include "gemm/cpu/blocks.h"

namespace turnout::gemm::cpu {

// [scale][code]. The values of codes 8 to 15 are the negatives of those of 0 to 7.
struct alignas(64) NibbleValues : std::array<std::array<float, 16>, 256> {};

// Some lines of one part, and a stretch of them that begins with a block.
struct Nibbles {
  quant::PartCopy part;
  int block_length;  // 16 or 32
  const NibbleValues* values;
  Range lines;
  Range depth;
};

// The loops for one instruction set.
struct NibbleLoops {
  // Into float32 [lines, depth].
  void (*dequantize)(const Nibbles& from, const Matrix& to);
  // Optional, for whole blocks: accumulators[i] += the dot product of `row` and line i, with the bits that
  // stream_multiply gives.
  void (*add_dot_products)(const float* row, const Nibbles& w, float* accumulators);
};

// Those that this processor can run, the fastest first.
std::span<const NibbleLoops> nibble_loops();

}  // namespace turnout::gemm::cpu
