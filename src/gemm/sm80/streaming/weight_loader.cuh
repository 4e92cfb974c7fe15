// A warp copies the steps of its strips to shared memory, one after the other and from one tile on to the
// next. What lies past the end of the sum becomes zero.
#pragma once

#include "gemm/sm80/streaming/params.cuh"

namespace turnout::gemm::packed::streaming {

// Eight lanes copy a line's codes, in four copies i for the strip. Four copy its scales, as scale_table.cuh
// lays them out.
__device__ __forceinline__ int channel_of_copy(int i) { return i % 2 * 4 + lane_index() / 8; }

__device__ __forceinline__ uint32_t target_of_copy(int i) {
  return (i / 2 * 8 + channel_of_copy(i)) * kStepBytes + place_of_piece(channel_of_copy(i), lane_index() % 8);
}

__device__ __forceinline__ const uint8_t* codes_of(const Params& params, int group, int first_output,
                                                   int half, int channel) {
  const Half& own = params.halves[half];
  return own.codes + group * own.group_bytes +
         line_of(params, first_output, half, channel).index * own.line_bytes;
}

__device__ __forceinline__ int own_word(const Places& places) {
  return lane_index() % 4 * (4 + static_cast<int>(places.per_4_blocks));
}

__device__ __forceinline__ const void* whole_word(const void* address) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) & ~uintptr_t{3});
}

__device__ __forceinline__ int skew_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) & 3;
}

__device__ __forceinline__ void load_any_codes(const Params& params, int group, int first_output, int step,
                                               uint32_t strip) {
  if (params.code_unit == kPieceBytes) {
    const int byte = step * kStepBytes + lane_index() % 8 * kPieceBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::cp_async_or_zero(strip + target_of_copy(i),
                            codes_of(params, group, first_output, i / 2, channel_of_copy(i)) + byte,
                            byte < params.code_bytes);
    return;
  }
  const int byte = step * kStepBytes + 4 * lane_index();
  const int count = clamp(params.code_bytes - byte, 0, 4);
#pragma unroll 2
  for (int line = 0; line < kStripLines; ++line) {
    const uint8_t* source = codes_of(params, group, first_output, line / 8, line % 8) + byte;
    const uint32_t target =
        strip + line * kStepBytes + place_of_piece(line % 8, lane_index() / 4) + lane_index() % 4 * 4;
    if (params.code_unit == 4) {
      ptx::cp_async_streaming<4>(target, source, count);
    } else {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) word |= i < count ? uint32_t{__ldg(source + i)} << 8 * i : 0;
      ptx::st_shared<uint32_t>(target, word);
    }
  }
}

// Of a step's, from the lane's word on.
__device__ __forceinline__ int scale_bytes(const Params& params, const Places& places, int first_element) {
  const int first_block = first_element >> params.halves[0].scales.block_shift;
  return min(places.step_bytes, places.line_bytes - first_block * places.size) - lane_index() % 4 * 4;
}

// Those that do not lie in words get no skew.
__device__ __forceinline__ void load_any_scales(const Params& params, const Places& places, int group,
                                                int line, int first_element, uint32_t target) {
  const int first_block = first_element >> params.halves[0].scales.block_shift;
  const int bytes = scale_bytes(params, places, first_element);
  if (params.scales_in_words) {
    const uint8_t* source =
        places.of_group(group) + (places.of_line(line) + places.of_element(first_element) + own_word(places));
    return ptx::cp_async_streaming<4>(target, whole_word(source), clamp(skew_of(source) + bytes, 0, 4));
  }
  const uint8_t* start = places.of_group(group) + places.of_line<int64_t>(line);
  uint32_t word = 0;
#pragma unroll 1
  for (int i = 0; i < min(bytes, 4); ++i) {
    const int block = first_block + ((lane_index() % 4 * 4 + i) >> (places.size / 2));
    word |= uint32_t{__ldg(start + places.of_block<int64_t>(block) + (i & (places.size - 1)))} << 8 * i;
  }
  ptx::st_shared<uint32_t>(target, word);
}

// For ragged strips, and for any strides and alignment.
inline __device__ __noinline__ void load_any_step(const Params& params, int group, int first_output, int step,
                                                  uint32_t strip) {
  load_any_codes(params, group, first_output, step, strip);
  if (params.bits == 16) return;
  const auto load_scales = [&](int i) {
    load_any_scales(params, params.halves[i % 2].scales.places(i >= 2), group,
                    line_of(params, first_output, i % 2, lane_index() / 4).index,
                    step * (params.bits == 4 ? 256 : 128),
                    strip + offsetof(StripMemory, scales) + (i * kWarpSize + lane_index()) * 4);
  };
  load_scales(0);
  load_scales(1);
#pragma unroll 1
  for (int i = 2; i < (params.format().has_zero_points ? 4 : 2); ++i) load_scales(i);
}

// Of what the epilogue needs: the aligned word that holds a line's bias, or its global scale.
class ColumnLoader {
 public:
  __device__ __forceinline__ ColumnLoader(const Params& params, const Work& work) {
    const int half = lane_index() % 2;
    const Line line = line_of(params, work.first_output, half, lane_index() / 4);
    const Matrix& bias = params.epilogue.bias;
    const WeightScales& weight = params.halves[half].scales;
    const bool of_bias = lane_index() % 4 < 2;
    const void* source = of_bias ? bias_at(bias, work.group, line.column) : nullptr;
    if (!of_bias && weight.format.family == Family::kNvFp4) source = weight.global_at(work.group, line.index);
    const bool exists =
        work.group >= 0 && line.exists && (of_bias ? static_cast<bool>(bias) : source != nullptr);
    source_ = static_cast<const char*>(whole_word(source));
    bytes_ = opaque(of_bias && bias.dtype != DType::kFloat32 ? 2 + skew_of(source) : 4);
    left_ = opaque(exists ? static_cast<int>(params.out.cols) - line.output : 0);
  }

  __device__ __forceinline__ void load(const Params& params, uint32_t target) {
    ptx::cp_async_streaming<4>(target, source_, left_ > 0 ? bytes_ : 0);
    left_ -= params.tile_outputs;
    if (lane_index() % 4 < 2) source_ += params.tile_bias_bytes;
  }

 private:
  const char* source_;
  uint32_t bytes_;
  int left_;  // outputs, from the lane's on
};

// Every instruction here competes with dequantizing, so a whole step of a whole strip only moves addresses
// on.
template <typename Format>
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const Params& params, const Work& work)
      : params_(params),
        group_(work.group),
        first_output_(work.first_output),
        target_(opaque(target_of_copy(0))),
        word_(opaque(4 * lane_index())),
        columns_(params, work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes_[half] =
          codes_of(params, group_, first_output_, half, channel_of_copy(0)) + lane_index() % 8 * kPieceBytes;
    }
    aim();
  }

  __device__ __forceinline__ void load(uint32_t strip) {
    if (is_whole_) {
      load_codes(strip);
      load_scales(strip + word_ + offsetof(StripMemory, scales));
    } else if (group_ >= 0 && first_output_ < params_.out.cols) {
      load_any_step(params_, group_, first_output_, step_, strip);
    }
    if (++step_ < params_.steps) return;
    columns_.load(params_, strip + word_ + offsetof(StripMemory, columns));
    step_ = 0;
    first_output_ += params_.tile_outputs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes_[half] += params_.tile_bytes[half];
    }
    aim();
  }

 private:
  static constexpr int kTables = Format::kBits == 16 ? 0 : (Format::kHasOffset ? 4 : 2);

  // From an even copy to the next.
  __device__ __forceinline__ static uint32_t target_change() { return 4 * kStepBytes + place_of_piece(4, 0); }
  __device__ __forceinline__ const Places& places(int i) const {
    return params_.halves[i % 2].scales.places(i >= 2);
  }

  __device__ __forceinline__ void aim() {
    is_whole_ = group_ >= 0 && first_output_ < params_.whole_outputs;
#pragma unroll
    for (int i = 0; i < kTables; ++i)
      scales_[i] =
          places(i).of_group(group_) +
          (places(i).of_line(line_of(params_, first_output_, i % 2, word_ / 16).index) + own_word(places(i)));
  }

  __device__ __forceinline__ void load_codes(uint32_t strip) const {
    const uint32_t byte = step_ * kStepBytes;
    const bool exists = static_cast<int>(byte + word_ % 32 * 4) < params_.code_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* source = codes_[half] + byte;
      const uint32_t target = strip + half * 8 * kStepBytes;
      ptx::cp_async_or_zero(target + target_, source, exists);
      ptx::cp_async_or_zero(target + (target_ ^ target_change()), source + params_.four_channel_bytes[half],
                            exists);
    }
  }

  __device__ __forceinline__ void load_scales(uint32_t target) const {
    const auto source = [&](int i) {
      return scales_[i] +
             int64_t{step_} * (static_cast<int>(places(i).per_128_elements) * (Format::kStepElements / 128));
    };
    if (step_ < params_.whole_steps) {
#pragma unroll
      for (int i = 0; i < kTables; ++i)
        ptx::cp_async_word_if((word_ & 12) < places(i).span, target + i * 4 * kWarpSize,
                              whole_word(source(i)));
    } else {
#pragma unroll
      for (int i = 0; i < kTables; ++i) {
        const int bytes = scale_bytes(params_, places(i), step_ * Format::kStepElements);
        ptx::cp_async_streaming<4>(target + i * 4 * kWarpSize, whole_word(source(i)),
                                   clamp(skew_of(source(i)) + bytes, 0, 4));
      }
    }
  }

  const Params& params_;
  const int group_;
  int first_output_;
  int step_ = 0;
  bool is_whole_;
  const uint32_t target_;
  const uint32_t word_;
  const uint8_t* codes_[2];
  const uint8_t* scales_[4];
  ColumnLoader columns_;
};

}  // namespace turnout::gemm::packed::streaming
