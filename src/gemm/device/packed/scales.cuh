// Where a weight's scales and zero points lie.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "gemm/device/packed/codec.cuh"

namespace turnout::gemm::packed {

// In bytes. Every layout is linear in these terms.
struct Places {
  const uint8_t* first;
  int64_t per_group;
  int64_t per_line;
  int64_t per_32_lines;   // beyond per_line
  int64_t per_128_lines;  // beyond both
  int64_t per_block;
  int64_t per_4_blocks;  // beyond per_block
  int64_t per_64_elements;
  int64_t per_128_elements;
  int32_t size;  // of one
  bool skewed;   // a line's may start within a word, as in checkpoints whose scales are not padded
  // For copying them a step at a time:
  int32_t line_bytes;
  int32_t step_bytes;
  int32_t span;            // of the aligned words that hold a step's
  int32_t steps_in_line;   // for which those words end within the line
  int32_t readable_steps;  // for which they may also reach into the next, before `last_group`
  int32_t last_group;

  // For which those words can be copied whole.
  __device__ __forceinline__ int whole_steps(int group) const {
    return group == last_group ? steps_in_line : readable_steps;
  }

  __device__ __forceinline__ const uint8_t* of_group(int group) const { return first + group * per_group; }

  // Within its group.
  template <typename Offset = int32_t>
  __device__ __forceinline__ Offset of_line(int line) const {
    return line * static_cast<Offset>(per_line) + (line >> 5) * static_cast<Offset>(per_32_lines) +
           (line >> 7) * static_cast<Offset>(per_128_lines);
  }
  template <typename Offset = int32_t>
  __device__ __forceinline__ Offset of_block(int block) const {
    return block * static_cast<Offset>(per_block) + (block >> 2) * static_cast<Offset>(per_4_blocks);
  }
  // The same for a multiple of 64 elements.
  __device__ __forceinline__ int of_element(int element) const {
    return (element >> 7) * static_cast<int>(per_128_elements) +
           (element >> 6 & 1) * static_cast<int>(per_64_elements);
  }
};

struct WeightScales {
  quant::Format format;
  int32_t block_shift;
  Places scales;
  Places zero_points;
  // NVFP4's float32 numbers: [groups, runs of lines].
  Matrix globals;
  int32_t lines_per_global;
  quant::GlobalScale global_kind;

  __device__ __forceinline__ const Places& places(bool of_zero_points) const {
    return of_zero_points ? zero_points : scales;
  }
  __device__ __forceinline__ const float* global_at(int group, int line) const {
    return globals.at<float>(group, globals.cols == 1 ? 0 : line / lines_per_global);
  }
  __device__ __forceinline__ float factor_of(float global) const {
    if (global_kind == quant::GlobalScale::kDivisor) return 1 / global;
    return global * (global_kind == quant::GlobalScale::kAmax ? 1 / quant::kNvFp4Range : 1);
  }
};

WeightScales place_scales(const quant::QuantizedTensor& weight, int step_elements);
// Whether 32 bits hold every offset within a group.
bool are_near(const quant::QuantizedTensor& weight);
// Whether, beyond that, this many aligned words hold a line's scales for each step of so many elements.
bool lie_in_words(const quant::QuantizedTensor& weight, int step_elements, int words);

}  // namespace turnout::gemm::packed
