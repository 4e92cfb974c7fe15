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

// For a warp, and kRuns runs of 32 lines. What lies past the end of a line becomes zero.
template <typename Table, int kRuns>
class ScaleCopier {
 public:
  // Each lane gives its own line of the run.
  __device__ __forceinline__ void aim(int run, const WeightScales& weight, int group, int line) {
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      if (kind == 1 && !weight.format.has_zero_points) break;
      const Places& places = weight.places(kind == 1);
      offsets_[kind][run] = skew_of(places, group) + places.of_line(line);
    }
  }

  // The elements from `first` on. Runs 0, 1, 4 and 5 belong to the first weight.
  __device__ __forceinline__ void copy(const WeightScales& first_weight, const WeightScales& second_weight,
                                       int group, int first, int count, int depth, uint32_t table) const {
    const int shift = first_weight.block_shift;
    const int blocks_left = ((depth - 1) >> shift) + 1 - (first >> shift);
    const int blocks = min(((count - 1) >> shift) + 1, blocks_left);
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      if (kind == 1 && !first_weight.format.has_zero_points) break;
#pragma unroll
      for (int which = 0; which < (kRuns > 2 ? 2 : 1); ++which) {
        const Places& places = (which == 0 ? first_weight : second_weight).places(kind == 1);
        copy_runs(places, offsets_[kind], which, group, first, blocks * places.size,
                  blocks_left * places.size, table + kind * Table::kBytes + 4 * lane_index());
      }
    }
  }

  __device__ __forceinline__ static int skew_of(const Places& places, int group) {
    return (reinterpret_cast<uintptr_t>(places.first) + group * static_cast<uint32_t>(places.per_group)) & 3;
  }

 private:
  static constexpr int kWords = Table::kWords;

  __device__ __forceinline__ static void copy_runs(const Places& places, const int (&offsets)[kRuns],
                                                   int which, int group, int first, int bytes, int bytes_left,
                                                   uint32_t target) {
    const int word = lane_index() % kWords;
    const uint8_t* start =
        places.of_group(group) - skew_of(places, group) + word * (4 + static_cast<int>(places.per_4_blocks));
    const int ahead = places.of_element(first);
    const auto for_each_copy = [&](int mask, auto&& body) {
#pragma unroll
      for (int i = 0; i < kRuns * kWords; ++i) {
        if (i / kWords / 2 % 2 != which) continue;
        const int line = i % kWords * (kWarpSize / kWords) + lane_index() / kWords;
        body(target + 4 * kWarpSize * i, __shfl_sync(kAllLanes, (offsets[i / kWords] + ahead) & mask, line));
      }
    };
    const int span = round_up(bytes + (places.skewed ? 3 : ahead & 3), 4);
    if (span <= bytes_left) {
      const int own = 4 * word < span ? 4 : 0;
      for_each_copy(~3,
                    [&](uint32_t to, int offset) { ptx::cp_async_streaming<4>(to, start + offset, own); });
    } else {
      for_each_copy(~0, [&](uint32_t to, int offset) {
        ptx::cp_async_streaming<4>(to, start + (offset & ~3), clamp((offset & 3) + bytes - 4 * word, 0, 4));
      });
    }
  }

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
      if (!kSkewChanges) offsets_[kind] += skews_[kind] & 3;
    }
  }

  // Also of a line a multiple of 4 further on.
  __device__ __forceinline__ StoredScales read(const WeightScales& weight, uint32_t table, int step, int quad,
                                               int lines = 0) const {
    const auto address = [&](int kind) {
      const int skew =
          kSkewChanges && skewed_ ? (skews_[kind] + bytes_of(weight, kind, step * kStepElements)) & 3 : 0;
      return table + offsets_[kind] + skew + bytes_of(weight, kind, quad * Format::kQuadElements) +
             lines * Table::kLineBytes;
    };
    if constexpr (kFamily == Family::kFp8) {
      return {ptx::ld_shared<uint32_t>(address(0))};
    } else if constexpr (kFamily == Family::kInt4) {
      return {ptx::ld_shared<uint16_t>(address(0)),
              weight.format.has_zero_points ? ptx::ld_shared<uint8_t>(address(1)) : quant::kMiddleCode};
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
  static constexpr bool kSkewChanges = kFamily == Family::kInt4 || (kMayBeSkewed && kStepElements % 128 != 0);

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
