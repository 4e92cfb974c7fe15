// A dgrad's scales, which change with every term of the sum. Two warps load them, and leave them in each
// stage as the Terms that the consumers' lanes need.
#pragma once

#include "gemm/sm90/large_packed/pipeline.cuh"

namespace turnout::gemm::sm90::large_packed {

inline constexpr int kChunkLines = 32;

__device__ __forceinline__ bool has_line_scales(const quant::Format& format) {
  return format.blocking == quant::Blocking::kRow;
}

// For each *chunk* of 32 lines it has two *layers* of 32 cells. Cell 4w + q is for the lanes 4g + q of
// consumer warp w, and its word i for lines 8i + 2q and 8i + 2q + 1. The first layer holds the multipliers,
// and the second whatever else a format has.
struct TermTable {
  static constexpr int kLayerBytes = 16 * kWarpSize;
  // A `second` of INT4 is at most 3 times a power of two, which leaves these bits to the zero point.
  static constexpr uint32_t kZeroPointBits = 0x003F003F;

  uint32_t address;

  // Of a warpgroup: the float32 that its weights are still to be multiplied by, and then 16 bits from each
  // writer of MXFP4, for whether any are unusual. 8-bit codes have there whether the next step needs its
  // multipliers.
  __device__ __forceinline__ uint32_t header(int warpgroup) const { return address + 8 * warpgroup; }
  __device__ __forceinline__ uint32_t cell(int chunk, int index) const {
    return address + 16 + chunk * 2 * kLayerBytes + 16 * index;
  }
};

// Each of the two warps takes every other 64 lines. Lane l fills cell l.
template <typename Format>
class TermWriter {
 public:
  __device__ __forceinline__ TermWriter(const Launch& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ void run() {
    Stages stages(Format::kQuadElements);
    TileQueue tiles(launch_.product);
    int count = warp_;
    for (Tile tile; (tile = next_tile(tiles)).steps != Tile::kNoMore;) {
#pragma unroll 1
      for (int part = 0; part < parts_of(launch_, tile); ++part) {
        begin(tile, part);
#pragma unroll 1
        for (int step = 0; step < launch_.steps; ++step, stages.advance()) {
          if (kWholeSteps && ++count % 2 == 0) continue;
          const int line = step * Format::kQuadElements + (kWholeSteps ? 0 : warp_ * kTileK);
          Loaded loaded;
          if (Format::kHasMantissas && !has_line_scales(format())) {
            const uint32_t next_scale = load_shared_scale(line, loaded);
            stages.wait_until_empty();
            write_terms(loaded, {stages.scales()}, keeps_power_of(next_scale));
          } else {
            load(line, loaded);
            if (line < kStride) prefetch(line + kStride);
            prefetch(line + 2 * kStride);
            stages.wait_until_empty();
            Format::kHasMantissas ? write_floats(loaded, {stages.scales()})
                                  : write_terms(loaded, {stages.scales()});
          }
          ptx::mbarrier_arrive(stages.full_barrier());
        }
      }
    }
  }

 private:
  static constexpr bool kWholeSteps = Format::kQuadElements == kTileK;
  static constexpr bool kHasGlobal = Format::kFamily == quant::Family::kNvFp4;
  static constexpr int kKinds = Format::kHasOffset ? 2 : 1;
  static constexpr int kStride = 2 * kTileK;  // from a warp's lines to its next

  using Scales = packed::StoredScales;
  using Loaded = Scales[2][8];
  using Stored = std::conditional_t<Format::kHasMantissas, uint32_t,
                                    std::conditional_t<kHasGlobal || Format::kHasOffset, uint16_t, uint8_t>>;

  __device__ __forceinline__ const quant::Format& format() const { return launch_.format(); }

  __device__ __forceinline__ void begin(const Tile& tile, int part) {
    const packed::WeightScales& weight = launch_.scales[part];
    const int element = tile.n + lane_index() / 4 * kWarpSize;
    const int end = min(tile.n + lane_index() % 2 * (kWideTileN - 1), launch_.elements - 1);
    part_ = part;
    has_columns_ = element < launch_.elements;
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      const packed::Places& places = weight.places(kind == 1);
      starts_[kind] = places.of_group(tile.group);
      own_[kind] = places.of_block(element >> weight.block_shift) + places.of_line(lane_index() % 4 * 2);
      ends_[kind] = places.of_block(end >> weight.block_shift) + places.of_line(lane_index() / 2);
    }
    if constexpr (kHasGlobal) global_ = __ldg(weight.global_at(tile.group, launch_.first_lines[part]));
  }

  // Calls body(kind, chunk, the chunk's first line, its first scale, bytes from one line to the next).
  __device__ __forceinline__ void for_each_chunk(int first_line, auto&& body) const {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      if (kind == 1 && !format().has_zero_points) return;
      const packed::Places& places = launch_.scales[part_].places(kind == 1);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const int line = first_line + chunk * kChunkLines;
        body(kind, chunk, line, starts_[kind] + places.of_line(launch_.first_lines[part_] + line),
             static_cast<int>(places.per_line));
      }
    }
  }

  // A scale that does not exist is 0.
  __device__ __forceinline__ void load(int first_line, Loaded& to) const {
    const int lines = has_columns_ ? launch_.lines : 0;
    for_each_chunk(first_line, [&](int kind, int chunk, int line, const uint8_t* start, int per_line) {
      start += own_[kind];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool exists = line + i / 2 * 8 < lines;
        const uint8_t* address = start + int64_t{per_line} * (i / 2 * 8 + i % 2);
        if (kind == 0) {
          to[chunk][i] = {ptx::ld_constant_if<Stored>(exists, address), quant::kMiddleCode};
        } else {
          to[chunk][i].zero_point = ptx::ld_constant_if<uint8_t>(exists, address);
        }
      }
    });
  }

  // FP8 in squares, or with one scale. Returns that of the next step, or of the last.
  __device__ __forceinline__ uint32_t load_shared_scale(int first_line, Loaded& to) const {
    const auto scale_of = [&](int line) {
      const int offset = launch_.scales[part_].scales.of_line(launch_.first_lines[part_] + line);
      return ptx::ld_constant_if<Stored>(has_columns_, starts_[0] + own_[0] + offset);
    };
    const uint32_t scale = scale_of(first_line);
#pragma unroll
    for (int i = 0; i < 16; ++i) to[i / 8][i % 8] = {scale};
    return scale_of(min(first_line + kTileK, launch_.lines - 1));
  }

  __device__ __forceinline__ bool keeps_power_of(uint32_t scale) const {
    return Format::kHasMantissas && !format().e5m2 &&
           packed::Mantissa::is_moderate<typename Format::Value>(scale);
  }

  // Both ends of the tile's share of each line, since a step does not cover a trip to DRAM.
  __device__ __forceinline__ void prefetch(int first_line) const {
    for_each_chunk(first_line, [&](int kind, int /*chunk*/, int line, const uint8_t* start, int per_line) {
#pragma unroll
      for (int i = 0; i < kChunkLines; i += 16)
        ptx::prefetch_l2_if(line + i + lane_index() / 2 < launch_.lines,
                            start + (ends_[kind] + i * per_line));
    });
  }

  // word_of() gets the scales of two lines.
  __device__ __forceinline__ void write_layer(const Loaded& loaded, const TermTable& table, int layer,
                                              auto&& word_of) const {
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const auto word = [&](int i) {
        return __uint_as_float(word_of(loaded[chunk][2 * i], loaded[chunk][2 * i + 1]));
      };
      const uint32_t cell =
          table.cell((kWholeSteps ? 0 : 2 * warp_) + chunk, layer * kWarpSize + lane_index());
      ptx::st_shared_v2(cell, {word(0), word(1)});
      ptx::st_shared_v2(cell + 8, {word(2), word(3)});
    }
  }

  __device__ __forceinline__ void write_floats(const Loaded& loaded, const TermTable& table) const {
    write_layer(loaded, table, 0, [](const Scales& even, const Scales& /*odd*/) { return even.scale; });
    write_layer(loaded, table, 1, [](const Scales& /*even*/, const Scales& odd) { return odd.scale; });
  }

  __device__ __forceinline__ void write_terms(const Loaded& loaded, const TermTable& table,
                                              bool next_keeps_power = false) const {
    const auto write_halves = [&](int layer, auto&& twice_of) {
      write_layer(loaded, table, layer, [&](const Scales& even, const Scales& odd) {
        return __byte_perm(twice_of(even), twice_of(odd), 0x5410);
      });
    };
    constexpr bool kAsks = Format::kFamily == quant::Family::kMxFp4;  // 8-bit codes are always mended
    bool unusual = false;
#pragma unroll
    for (int i = 0; i < 16 && kAsks; ++i) unusual |= Format::is_unusual(loaded[i / 8][i % 8], format());
    unusual = kAsks && __any_sync(kAllLanes, unusual);
    const bool keeps_power = keeps_power_of(loaded[0][0].scale);
    const uint32_t ones = cuda::pack_pair<typename Format::Value>(1, 1);
    write_halves(0, [&](const Scales& own) {
      return keeps_power ? ones : Format::terms_of(own, format(), 0).multiplier;
    });
    if (kAsks && !unusual) {
      write_halves(1, [&](const Scales& /*own*/) { return ones; });
    } else if (Format::kBits == 4 || Format::kHasSecond) {
      write_halves(1, [&](const Scales& own) { return second_layer(own); });
    }
    write_header(table, factor(loaded[0][0], keeps_power),
                 kAsks ? unusual : Format::kBits == 8 && !next_keeps_power);
  }

  __device__ __forceinline__ uint32_t second_layer(const Scales& stored) const {
    const packed::Terms terms = Format::terms_of(stored, format(), 1);
    if (kHasGlobal) return terms.multiplier;  // of the last 16 columns
    if (!Format::kHasOffset) return terms.second;
    return Format::kHasSecond ? ptx::select_bits(TermTable::kZeroPointBits, terms.offset, terms.second)
                              : terms.offset;
  }

  __device__ __forceinline__ float factor(const Scales& stored, bool keeps_power) const {
    packed::Mantissa mantissa;
    if (Format::kHasMantissas) mantissa.move_to(stored.scale, keeps_power);
    return Format::kShortfall * (kHasGlobal ? launch_.scales[part_].factor_of(global_) : mantissa.value());
  }

  __device__ __forceinline__ void write_header(const TermTable& table, float factor, bool unusual) const {
    if (lane_index() % 16 != 0) return;
    const uint32_t header = table.header(lane_index() / 16);
    if (kWholeSteps || warp_ == 0) ptx::st_shared_f32(header, factor);
    if (kWholeSteps) ptx::st_shared<uint32_t>(header + 4, unusual);
    if (!kWholeSteps) ptx::st_shared<uint16_t>(header + 4 + 2 * warp_, unusual);
  }

  const Launch& launch_;
  const int warp_;
  int part_ = 0;
  bool has_columns_ = false;
  const uint8_t* starts_[kKinds] = {};
  int own_[kKinds] = {};
  int ends_[kKinds] = {};
  float global_ = 1;
};

}  // namespace turnout::gemm::sm90::large_packed
