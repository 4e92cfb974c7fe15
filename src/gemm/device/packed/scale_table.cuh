// A step's scales in shared memory, in an fprop. Each line has kWords words there: the aligned ones that hold
// its scales, which are therefore *skewed* by up to three bytes. Zero points have a table of their own behind
// that. A load from global memory would wait for every copy that was asked for before it.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/warp.h"
#include "gemm/device/packed/scales.cuh"

namespace turnout::gemm::packed {

template <int kLineCount, int kWordCount>
struct ScaleTable {
  static constexpr int kWords = kWordCount;
  static constexpr int kLineBytes = 4 * kWords;
  static constexpr int kBytes = kLineCount * kLineBytes;
};

// For a warp, and kRuns runs of 32 lines. Scales past the end of a line become zero.
template <typename Table, int kRuns>
class ScaleCopier {
 public:
  // Each lane gives its own line of the run.
  __device__ __forceinline__ void aim(int run, const WeightScales& weight, int group, int line) {
    offsets_[0][run] = skew_of(weight.scales, group) + weight.scales.of_line(line);
    if (run == 0 || run == 2) starts_[run / 2] = start_of(weight.scales, group);
    if (weight.format.has_zero_points)
      offsets_[1][run] = skew_of(weight.zero_points, group) + weight.zero_points.of_line(line);
  }

  // Runs 0, 1, 4 and 5 belong to the first weight. One warp does this in every step, so little is left to
  // work out here.
  template <bool kMayHaveZeroPoints = true>
  __device__ __forceinline__ void copy(const WeightScales& first_weight, const WeightScales& second_weight,
                                       int group, int step, int step_elements, uint32_t table) const {
    const Step at{step, step * step_elements, first_weight.block_shift};
    const bool has_zero_points = kMayHaveZeroPoints && first_weight.format.has_zero_points;
    if (has_zero_points && first_weight.scales.span == 4) {
      copy_own_lines<0, 0>(first_weight.scales, group, at, table);
      copy_own_lines<0, 1>(second_weight.scales, group, at, table);
    } else {
      copy_runs<0>(first_weight.scales, group, at, table + 4 * lane_index());
      copy_runs<1>(second_weight.scales, group, at, table + 4 * lane_index());
    }
    if (!has_zero_points) return;
    copy_own_lines<1, 0>(first_weight.zero_points, group, at, table);
    copy_own_lines<1, 1>(second_weight.zero_points, group, at, table);
  }

  // For a warp with registers to spare, after aim(): where each of the lane's copies starts.
  struct Sources {
    static constexpr uint32_t kZero = 1U << 31;  // signed offsets would take two registers each
    uint32_t offsets[kRuns * Table::kWords];
  };
  __device__ __forceinline__ Sources sources() const {
    Sources sources;
#pragma unroll
    for (int i = 0; i < kRuns * kWords; ++i)
      sources.offsets[i] =
          __shfl_sync(kAllLanes, (offsets_[0][i / kWords] & ~3) + Sources::kZero, line_of_copy(i));
    return sources;
  }

  // Those take half the instructions, for whole steps of whole words without zero points.
  __device__ __forceinline__ void copy(const Sources& sources, const Places& first, const Places& second,
                                       int first_element, uint32_t table) const {
    const uint8_t* starts[2] = {starts_[0] - Sources::kZero + first.of_element(first_element),
                                starts_[1] - Sources::kZero + second.of_element(first_element)};
    const bool exist[2] = {4 * word() < first.span, 4 * word() < second.span};
    const uint32_t own = opaque(table + 4 * lane_index());
#pragma unroll
    for (int i = 0; i < kRuns * kWords; ++i) {
      const int weight = i / kWords / 2 % 2;
      ptx::cp_async_streaming<4>(own + 4 * kWarpSize * i, starts[weight] + sources.offsets[i],
                                 exist[weight] ? 4 : 0);
    }
  }

  // The same with zero points: where the lane's own lines start, among the scales and among those.
  struct Lines {
    const uint8_t* starts[2][kRuns];
  };
  __device__ __forceinline__ Lines lines(const WeightScales& first, const WeightScales& second,
                                         int group) const {
    Lines lines;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const Places& places = (i % kRuns / 2 % 2 == 0 ? first : second).places(i >= kRuns);
      lines.starts[i / kRuns][i % kRuns] =
          opaque(places.of_group(group) - skew_of(places, group) + offsets_[i / kRuns][i % kRuns]);
    }
    return lines;
  }

  __device__ __forceinline__ static void copy(const Lines& lines, const WeightScales& first,
                                              const WeightScales& second, int first_element, uint32_t table) {
    const uint32_t own = opaque(table + lane_index() * Table::kLineBytes);
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int kind = i / kRuns;
      const int run = i % kRuns;
      const Places& places = (run / 2 % 2 == 0 ? first : second).places(kind == 1);
      const auto from =
          reinterpret_cast<uintptr_t>(lines.starts[kind][run] + places.of_element(first_element));
      copy_words(own + kind * Table::kBytes + run * kRunBytes,
                 reinterpret_cast<const uint8_t*>(from & ~uintptr_t{3}), kind == 1, places);
    }
  }

  __device__ __forceinline__ static int skew_of(const Places& places, int group) {
    return (reinterpret_cast<uintptr_t>(places.first) + group * static_cast<uint32_t>(places.per_group)) & 3;
  }

 private:
  static constexpr int kWords = Table::kWords;
  static constexpr int kRunBytes = kWarpSize * Table::kLineBytes;

  struct Step {
    int index;
    int first_element;
    int block_shift;

    // That it has of a line.
    __device__ __forceinline__ int bytes(const Places& places) const {
      return min(places.step_bytes, places.line_bytes - (first_element >> block_shift) * places.size);
    }
  };

  __device__ __forceinline__ static int word() { return lane_index() % kWords; }

  // Within its run.
  __device__ __forceinline__ static int line_of_copy(int i) {
    return i % kWords * (kWarpSize / kWords) + lane_index() / kWords;
  }

  // Or the compiler would work it out again in every step.
  __device__ __forceinline__ static const uint8_t* opaque(const uint8_t* address) {
    asm("" : "+l"(address));
    return address;
  }
  // Or it would keep each copy's distance from the table in a register.
  __device__ __forceinline__ static uint32_t opaque(uint32_t address) {
    asm("" : "+r"(address));
    return address;
  }

  __device__ __forceinline__ static const uint8_t* start_of(const Places& places, int group) {
    return opaque(places.of_group(group) +
                  (word() * (4 + static_cast<int>(places.per_4_blocks)) - skew_of(places, group)));
  }

  template <int kWeight>
  __device__ __forceinline__ void copy_runs(const Places& places, int group, const Step& step,
                                            uint32_t target) const {
    const uint8_t* start = starts_[kWeight];
    const int ahead = places.of_element(step.first_element);
    const auto for_each_copy = [&](int mask, auto&& body) {
#pragma unroll
      for (int i = 0; i < kRuns * kWords; ++i) {
        if (i / kWords / 2 % 2 != kWeight) continue;
        body(target + 4 * kWarpSize * i,
             __shfl_sync(kAllLanes, (offsets_[0][i / kWords] + ahead) & mask, line_of_copy(i)));
      }
    };
    if (step.index < places.whole_steps(group)) {
      const int own = 4 * word() < places.span ? 4 : 0;
      for_each_copy(~3,
                    [&](uint32_t to, int offset) { ptx::cp_async_streaming<4>(to, start + offset, own); });
    } else {
      const int bytes = step.bytes(places) - 4 * word();
      for_each_copy(~0, [&](uint32_t to, int offset) {
        ptx::cp_async_streaming<4>(to, start + (offset & ~3), clamp((offset & 3) + bytes, 0, 4));
      });
    }
  }

  // Of one line in a whole step. A zero point has half the bytes of a scale, and may be skewed.
  __device__ __forceinline__ static void copy_words(uint32_t to, const uint8_t* from, bool of_zero_points,
                                                    const Places& places) {
#pragma unroll
    for (int i = 0; i < (of_zero_points ? Table::kLineBytes / 2 + 4 : Table::kLineBytes); i += 4)
      ptx::cp_async_word_if(i == 0 || i < places.span, to + i, from + i);
  }

  // For what fills few of a line's words: a lane copies those of its own lines. Kind 1 is the zero points.
  template <int kKind, int kWeight>
  __device__ __forceinline__ void copy_own_lines(const Places& places, int group, const Step& step,
                                                 uint32_t table) const {
    const int ahead = places.of_element(step.first_element);
    const uint8_t* start = places.of_group(group) - skew_of(places, group);
    const uint32_t own = opaque(table + kKind * Table::kBytes + lane_index() * Table::kLineBytes);
    const auto for_each_line = [&](auto&& body) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (run / 2 % 2 != kWeight) continue;
        const int offset = offsets_[kKind][run] + ahead;
        body(own + run * kRunBytes, start + (offset & ~3), offset & 3);
      }
    };
    if (step.index < places.whole_steps(group))
      return for_each_line(
          [&](uint32_t to, const uint8_t* from, int /*skew*/) { copy_words(to, from, kKind == 1, places); });
#pragma unroll 1
    for (int i = 0; i < places.span; i += 4) {
      for_each_line([&](uint32_t to, const uint8_t* from, int skew) {
        ptx::cp_async_streaming<4>(to + i, from + i, clamp(skew + step.bytes(places) - i, 0, 4));
      });
    }
  }

  const uint8_t* starts_[2] = {};  // of each weight's scales
  int offsets_[2][kRuns] = {};
};

// For one line, and the lane's piece of each quad. A step has kStepElements.
template <typename Format, typename Table, int kStepElements>
class ScaleReader {
 public:
  ScaleReader() = default;
  // `place` is the line's in the table. Without `skewed`, each step's scales begin a word.
  __device__ __forceinline__ ScaleReader(const WeightScales& weight, int group, int line, int place,
                                         bool skewed = true)
      : skewed_(skewed) {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      const Places& places = weight.places(kind == 1);
      offsets_[kind] = kind * Table::kBytes + place * Table::kLineBytes +
                       bytes_of(weight, kind, lane_index() % 4 * Format::kPieceElements);
      if (kMayBeSkewed && skewed)
        skews_[kind] = ScaleCopier<Table, 1>::skew_of(places, group) + places.of_line(line);
      if (!skew_changes(kind)) offsets_[kind] += skews_[kind] & 3;
    }
  }

  // Also of a line a multiple of 4 further on.
  __device__ __forceinline__ StoredScales read(const WeightScales& weight, uint32_t table, int step, int quad,
                                               int lines = 0) const {
    const auto address = [&](int kind) {
      const int skew = skew_changes(kind) && skewed_
                           ? (skews_[kind] + bytes_of(weight, kind, step * kStepElements)) & 3
                           : 0;
      return table + offsets_[kind] + skew + bytes_of(weight, kind, quad * Format::kQuadElements) +
             lines * Table::kLineBytes;
    };
    if constexpr (kFamily == Family::kFp8) {
      return {ptx::ld_shared<uint32_t>(address(0))};
    } else if constexpr (kFamily == Family::kInt4) {
      return {ptx::ld_shared<uint16_t>(address(0)), Format::has_zero_points(weight.format)
                                                        ? ptx::ld_shared<uint8_t>(address(1))
                                                        : quant::kMiddleCode};
    } else if constexpr (kFamily == Family::kNvFp4) {
      return {ptx::ld_shared<uint16_t>(address(0))};
    } else {
      return {ptx::ld_shared<uint8_t>(address(0))};
    }
  }

 private:
  static constexpr Family kFamily = Format::kFamily;
  static constexpr int kKinds = Format::kHasOffset ? 2 : 1;
  static constexpr bool kMayBeSkewed = kFamily != Family::kFp8 && kFamily != Family::kNvFp4;

  // Unless every step has whole words. INT4's longest block has a scale of two bytes and a zero point of one.
  __device__ __forceinline__ static constexpr bool skew_changes(int kind) {
    if (kFamily == Family::kInt4) return kind == 1 || kStepElements % 256 != 0;
    return kMayBeSkewed && kStepElements % 128 != 0;
  }

  // Of the scales before an element's.
  __device__ __forceinline__ static int bytes_of(const WeightScales& weight, int kind, uint32_t element) {
    if (kFamily == Family::kInt4) return (element >> weight.block_shift) * (kind == 0 ? 2 : 1);
    return kFamily == Family::kFp8 ? 0 : element / quant::block_length(kFamily);
  }

  bool skewed_ = true;
  uint32_t offsets_[kKinds] = {};
  int skews_[kKinds] = {};
};

}  // namespace turnout::gemm::packed
