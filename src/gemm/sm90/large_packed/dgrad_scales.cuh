// A dgrad's scales, which change with every term of the sum. While a warpgroup multiplies one step, it turns
// those of the next into Terms in a table, and loads those of the one after. A float32 scale needs no table,
// since it is the same for a warpgroup's columns and for two steps.
#pragma once

#include <utility>

#include "gemm/sm90/large_packed/pipeline.cuh"

namespace turnout::gemm::sm90::large_packed {

template <typename Format>
class DgradScales {
 public:
  __device__ __forceinline__ DgradScales(const Launch& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ void begin(const Tile& tile) {
    group_ = tile.group;
    element_ = tile.n + warp_ / 4 * kHalfColumns + (kHasTable ? lane_index() % 4 * kWarpSize : 0);
    mantissa_ = {};
    global_ = 1;
    begin_part(0);
    load_next();
  }

  // What the accumulators are to be multiplied by, before enter().
  __device__ __forceinline__ float ratio_at(int part, int step) {
    if constexpr (Format::kHasMantissas) return step % 2 == 0 ? mantissa_.move_to(loaded_[0].scale) : 1;
    return step == 0 ? take_global(part) : 1;
  }
  // And at the end.
  __device__ __forceinline__ float factor() const { return kHasGlobal ? global_ : mantissa_.value(); }

  // Returns whether any of the step's weights are unusual.
  __device__ __forceinline__ bool enter(int part, int step) {
    if constexpr (kHasTable) {
      if (part == 0 && step == 0) {
        unusual_ = false;
#pragma unroll
        for (int i = 0; i < kLoads; ++i) fill(i);
        load_next();
      }
      turn_ ^= 1;
      return ptx::barrier_any(1 + warp_ / 4, 4 * kWarpSize, std::exchange(unusual_, false));
    } else {
      if (step % 2 == 0) {
        current_ = loaded_[0];
        load_next();
      }
      return Format::is_unusual(current_, launch_.format());
    }
  }

  // After each run of 16 terms.
  __device__ __forceinline__ void prepare_next(int runs_left) {
    if (!kHasTable || 2 * runs_left >= kLoads) return;
    fill(2 * runs_left);
    fill(2 * runs_left + 1);
    if (runs_left == 0) load_next();
  }

  // For the first and the last eight lines of a run.
  template <bool kMend>
  __device__ __forceinline__ void read(int run, packed::Terms (&to)[2]) const {
    if constexpr (kHasTable) {
      const int block = warp_ % 4 + (kHasGlobal ? lane_index() / 16 * 4 : 0);
      const uint32_t address = table(turn_ ^ 1) + block * kTermRowBytes + run * 32 + lane_index() % 4 * 8;
      const bool has_seconds = Format::kHasSecond && (kMend || !Format::kMayBeUnusual);
      const uint2 multipliers = ptx::ld_shared_v2(address);
      const uint2 seconds = has_seconds ? ptx::ld_shared_v2(address + kSecondRows) : uint2{};
      const uint2 offsets = Format::kHasOffset ? ptx::ld_shared_v2(address + kOffsetRows) : uint2{};
      to[0] = {multipliers.x, seconds.x, offsets.x};
      to[1] = {multipliers.y, seconds.y, offsets.y};
    } else {
      to[0] = to[1] = Format::terms_of(current_, launch_.format(), 0);
    }
  }

 private:
  static constexpr bool kHasTable = !Format::kHasMantissas;
  static constexpr bool kHasGlobal = Format::kFamily == quant::Family::kNvFp4;
  static constexpr int kLinesPerLoad = kHasTable ? Format::kQuadElements : kScaleBlock;
  static constexpr int kLoads = kHasTable ? kLinesPerLoad / kWarpSize : 1;
  static constexpr int kSecondRows = 4 * kTermRowBytes;  // or NVFP4's multipliers for the last 16 of 32
  static constexpr int kOffsetRows = 8 * kTermRowBytes;

  using Stored = std::conditional_t<Format::kHasMantissas, uint32_t,
                                    std::conditional_t<kHasGlobal || Format::kHasOffset, uint16_t, uint8_t>>;

  __device__ __forceinline__ uint32_t table(int turn) const {
    return ptx::shared_address(memory().terms[warp_ / 4][turn]);
  }
  // For the table, a thread loads the scales of 32 columns in every 32nd line.
  __device__ __forceinline__ int own_line() const { return kHasTable ? warp_ % 4 * 8 + lane_index() / 4 : 0; }

  __device__ __forceinline__ void begin_part(int part) {
    const packed::WeightScales& weight = launch_.scales[part];
    part_ = part;
    line_ = 0;
#pragma unroll
    for (int kind = 0; kind < (Format::kHasOffset ? 2 : 1); ++kind) {
      const packed::Places& places = weight.places(kind == 1);
      offsets_[kind] = places.of_line(own_line()) + places.of_block(element_ >> weight.block_shift);
    }
    if constexpr (kHasGlobal)
      next_global_ =
          ptx::ld_constant_if<uint32_t>(group_ >= 0, weight.global_at(group_, launch_.first_lines[part]));
  }

  // A scale that does not exist is 0.
  __device__ __forceinline__ void load_next() {
    if (line_ >= launch_.lines && part_ + 1 < launch_.summed_parts()) begin_part(1);
    const packed::WeightScales& weight = launch_.scales[part_];
    const int lines = (group_ >= 0) & (element_ < launch_.elements) ? launch_.lines - own_line() : 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int line = line_ + i * kWarpSize;
      const auto address = [&](int kind) {
        const packed::Places& places = weight.places(kind == 1);
        return places.of_group(group_) + (places.of_line(launch_.first_lines[part_] + line) + offsets_[kind]);
      };
      loaded_[i].scale = ptx::ld_constant_if<Stored>(line < lines, address(0));
      if constexpr (Format::kHasOffset)
        loaded_[i].zero_point = ptx::ld_constant_if<uint8_t>((line < lines) & weight.format.has_zero_points,
                                                             address(1), quant::kMiddleCode);
    }
    line_ += kLinesPerLoad;
  }

  __device__ __forceinline__ void fill(int i) {
    const int line = own_line();
    const int place = i * kWarpSize + line / 16 * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2;
    const uint32_t address = table(turn_) + lane_index() % 4 * kTermRowBytes + 2 * place;
    const quant::Format& format = launch_.format();
    const packed::Terms terms = Format::terms_of(loaded_[i], format, 0);
    ptx::st_shared<uint16_t>(address, terms.multiplier);
    if constexpr (kHasGlobal)
      ptx::st_shared<uint16_t>(address + kSecondRows, Format::terms_of(loaded_[i], format, 1).multiplier);
    if constexpr (Format::kHasSecond) ptx::st_shared<uint16_t>(address + kSecondRows, terms.second);
    if constexpr (Format::kHasOffset) ptx::st_shared<uint16_t>(address + kOffsetRows, terms.offset);
    unusual_ |= Format::is_unusual(loaded_[i], format);
  }

  // NVFP4's accumulators hold their sums divided by the latest global scale. One that is nothing beside the
  // one before it is raised, so that they cannot overflow.
  __device__ __forceinline__ float take_global(int part) {
    const float last = global_;
    global_ = launch_.scales[part].factor_of(__uint_as_float(next_global_));
    if (part == 0 || global_ == last) return 1;
    if (fabsf(global_) < 0x1p-40F * fabsf(last)) global_ = 0x1p-40F * last;
    return last / global_;
  }

  const Launch& launch_;
  const int warp_;
  int turn_ = 0;  // of the table that is being filled
  int group_ = 0;
  int element_ = 0;
  int part_ = 0;  // of the next load
  int line_ = 0;
  int offsets_[2] = {};
  bool unusual_ = false;
  packed::StoredScales loaded_[kLoads] = {};
  packed::StoredScales current_{};
  packed::Mantissa mantissa_;
  uint32_t next_global_ = 0;
  float global_ = 1;
};

}  // namespace turnout::gemm::sm90::large_packed
