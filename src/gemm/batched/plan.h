// How a batched product is cut into pieces whose scratch stays within a bound. It follows from shapes and
// types alone.
#pragma once

#include <cstdint>

#include "gemm/batched/product.h"

namespace turnout::gemm::batched {

// A piece has to fill a GPU several times over, while a CPU does best with one that its caches can hold.
inline constexpr int64_t kGpuScratchBytes = int64_t{256} << 20;
inline constexpr int64_t kCpuScratchBytes = int64_t{32} << 20;

struct Extent {
  int64_t batches = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
};

struct Plan {
  Extent piece;               // the largest
  bool packed_right = false;  // few rows: the right operand is dequantized inside a kernel
  bool stages_left = false;   // as bfloat16 in scratch
  bool stages_right = false;
  bool through_accumulators =
      false;  // float32 accumulators go to scratch, and a pass of its own finishes them
};

// Rows of scratch are multiples of 16 bytes, as tensor cores want them.
inline int64_t scratch_pitch(int64_t cols) { return round_up<int64_t>(cols, 8); }

// The elements that a staged operand takes for each batch.
inline int64_t staged_elements(const Operand& operand, int64_t lines, int64_t depth) {
  return operand.transposed ? depth * scratch_pitch(lines) : lines * scratch_pitch(depth);
}

// The bound gives way only where swizzled scales, or the kernel for few rows, keep a very long axis whole.
Plan choose_plan(const Product& product, bool on_gpu, int64_t scratch_bytes);

}  // namespace turnout::gemm::batched
