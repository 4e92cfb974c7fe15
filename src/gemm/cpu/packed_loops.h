// The loops over packed weights, for each instruction set: dequantizing lines, and multiplying by them in
// registers.
#pragma once

#include <array>
#include <span>

#include "gemm/cpu/blocks.h"

namespace turnout::gemm::cpu {

// An E2M1 code and its block's 8-bit scale have 256 x 16 values between them: [scale][code]. The values of
// codes 8 to 15 are the negatives of those of 0 to 7.
struct alignas(64) Fp4Values : std::array<std::array<float, 16>, 256> {};

// Some lines of one part, and a stretch of them that begins with a block.
struct PackedLines {
  quant::Format format;
  quant::PartCopy part;
  Matrix zero_points;
  const Fp4Values* fp4_values;  // for those formats, which need neither of the next two
  DType dtype;                  // what the values are rounded to
  bool exact;                   // they leave out any float32 scale
  Range lines;
  Range depth;

  bool has_whole_steps() const { return depth.size % min_of(format.block(), 32) == 0; }
};

struct PackedLoops {
  // Into float32 [lines, depth].
  void (*dequantize)(const PackedLines& from, const Matrix& to);
  // Optional, where has_whole_steps(): accumulators[i] += the dot product of `row` and line i, with the bits
  // that stream_multiply gives.
  void (*add_dot_products)(const float* row, const PackedLines& w, float* accumulators);
};

// Those that this processor can run, the fastest first.
std::span<const PackedLoops> packed_loops();

}  // namespace turnout::gemm::cpu
