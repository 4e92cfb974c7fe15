// Encodes the runs of one tile for one copy. The backends differ only in how they fetch runs and gather the
// amax of a block.
#pragma once

#include <cstdint>

#include "quant/jobs.h"

namespace turnout::quant {

// The codes of values[0..3] times their multipliers, which lie kMultiplierStride apart.
template <typename Fp8, int64_t kMultiplierStride>
TURNOUT_HOST_DEVICE uint32_t encode_fp8_word(const float* values, const float* multipliers) {
  const auto scaled = [&](int i) { return rounded_product(values[i], multipliers[i * kMultiplierStride]); };
  return encode_fp8_pair<Fp8>(scaled(0), scaled(1)) | encode_fp8_pair<Fp8>(scaled(2), scaled(3)) << 16;
}

template <typename Fp8>
TURNOUT_HOST_DEVICE Words<16> encode_fp8_run(const Run& from, float multiplier) {
  Words<16> codes;
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int i = 0; i < 4; ++i) codes.words[i] = encode_fp8_word<Fp8, 0>(from.values + 4 * i, &multiplier);
#else
  uint8_t bytes[kRunLength];  // a loop that vectorizes
  for (int i = 0; i < kRunLength; ++i) bytes[i] = encode_fp8<Fp8>(from.values[i] * multiplier);
  codes = bit_cast<Words<16> >(bytes);
#endif
  return codes;
}

TURNOUT_HOST_DEVICE Words<16> encode_fp8_run(const Run& from, float multiplier, bool e5m2) {
  return e5m2 ? encode_fp8_run<E5M2>(from, multiplier) : encode_fp8_run<E4M3>(from, multiplier);
}

// For FP8 with float32 scales.
TURNOUT_HOST_DEVICE BlockScale float_block_scale(float amax, const Format& format, const Rounding& rounding) {
  if (rounding.keeps_faults && amax > FLT_MAX) return {1, bit_cast<uint32_t>(NAN)};
  if (rounding.rule == ScaleRule::kDeepGemm) return deepgemm_scale(amax, rounding.pow2);
  return fp8_scale(amax, format.e5m2 ? E5M2::kMax : E4M3::kMax, rounding.on_overflow, rounding.pow2);
}

// Stores codes at one place in each of a tile's rows of codes, as far as the rows and their bytes exist.
template <typename Codes>
class CodeWriter {
 public:
  TURNOUT_HOST_DEVICE CodeWriter(const PartCopy& to, int first_row, int byte)
      : top_(to.codes + first_row * to.pitch + byte),
        pitch_(to.pitch),
        room_(to.code_bytes - byte),
        rows_(room_ > 0 ? to.code_rows - first_row : 0) {
    constexpr int kBytes = sizeof(Codes);
    whole_rows_ = room_ >= kBytes && is_aligned(top_, kBytes) && pitch_ % kBytes == 0 ? rows_ : 0;
  }

  TURNOUT_HOST_DEVICE void store(int row, const Codes& codes) const {
    uint8_t* to = top_ + static_cast<uint32_t>(row) * pitch_;
    if (row < whole_rows_) {
      store_aligned(to, codes);
    } else if (row < rows_) {
      store_words(to, codes, room_);
    }
  }

 private:
  uint8_t* top_;
  int64_t pitch_;
  int room_;
  int rows_;
  int whole_rows_;  // that take one aligned store
};

// `line` and `run` count from the tile's corner.
template <Family kFamily>
class Encoder {
 public:
  using Codes = RunCodes<kFamily>;

  TURNOUT_HOST_DEVICE Encoder(const QuantizeJob& job, const Tile& tile, bool columnwise)
      : format_(job.out.format),
        rounding_(job.rounding),
        columnwise_(columnwise),
        first_line_(tile.first_line(columnwise)),
        first_element_(tile.first_element(columnwise)),
        to_(job.out.part_copy(tile.part, columnwise)) {
    if (format_.needs_part_amax()) {
      part_amax_ = static_cast<const float*>(job.out.copy(columnwise).global.data)[tile.part.index];
    }
    if constexpr (kFamily == Family::kNvFp4) nvfp4_scale_ = NvFp4Scaling(part_amax_);
    if (element_bits(kFamily) == 4 && rounding_.stochastic) seed_ = rounding_.seed.load();
  }

  TURNOUT_HOST_DEVICE const PartCopy& target() const { return to_; }
  TURNOUT_HOST_DEVICE float part_amax() const { return part_amax_; }
  TURNOUT_HOST_DEVICE const NvFp4Scaling& nvfp4_scaling() const { return nvfp4_scale_; }

  TURNOUT_HOST_DEVICE BlockScale scale_for(float amax) const {
    if constexpr (kFamily == Family::kMxFp8) {
      const float largest = format_.e5m2 ? E5M2::kMax : E4M3::kMax;
      return mx_scale(amax, largest, format_.e5m2 ? 1 / E5M2::kMax : 1 / E4M3::kMax, rounding_.rule);
    } else if constexpr (kFamily == Family::kMxFp4) {
      return mx_scale(amax, kMaxE2M1, 1 / kMaxE2M1, rounding_.rule);
    } else if constexpr (kFamily == Family::kNvFp4) {
      const uint32_t code = nvfp4_scale_.code_for(amax);
      return {nvfp4_scale_.multiplier_for(code), code};
    } else {
      return float_block_scale(amax, format_, rounding_);
    }
  }

  TURNOUT_HOST_DEVICE Codes encode(const Run& from, float multiplier, int line, int run) const {
    if constexpr (element_bits(kFamily) == 8) {
      return encode_fp8_run(from, multiplier, format_.e5m2);
    } else {
      if (!rounding_.stochastic) {
        return {{encode_e2m1_word<false>(from.values, multiplier),
                 encode_e2m1_word<false>(from.values + 8, multiplier)}};
      }
      const Words<16> random = random_bytes(line, run);
      const auto bytes = [&](int i) { return uint64_t{random.words[i + 1]} << 32 | random.words[i]; };
      return {{encode_e2m1_word<true>(from.values, multiplier, bytes(0)),
               encode_e2m1_word<true>(from.values + 8, multiplier, bytes(2))}};
    }
  }

  // One for each value of the run, if they are rounded stochastically.
  TURNOUT_HOST_DEVICE Words<16> random_bytes(int line, int run) const {
    const Words<16> place{{static_cast<uint32_t>(first_element_ / kRunLength + run),
                           static_cast<uint32_t>(first_line_ + line), columnwise_ ? 1U : 0U, 0}};
    return philox(place, seed_);
  }

  // For a copy whose lines are stored as rows.
  TURNOUT_HOST_DEVICE CodeWriter<Codes> writer(int run) const {
    return {to_, first_line_, format_.code_bytes(first_element_) + run * static_cast<int>(sizeof(Codes))};
  }

  // Four consecutive 8-bit scales of a line, the first of them number 4 * `quad` in the tile.
  TURNOUT_HOST_DEVICE void store_scale_quad(Words<4> scales, int line, int quad) const {
    const int block = first_element_ / block_length(kFamily) + 4 * quad;
    if (block >= to_.grid.padded_inner) return;
    if (first_line_ + line >= to_.grid.outer) scales = {};  // padding, even where a square block reaches in
    uint8_t* to = to_.scales + to_.scale_index(first_line_ + line, block);
    if (to_.swizzled || !to_.grid.inner_first) return store_aligned(to, scales);
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) to[i * to_.inner_stride] = scales.byte(i);
  }

  // An FP8 scale. Every line of the tile reports its own, and the first to share one stores it.
  TURNOUT_HOST_DEVICE void store_float_scale(uint32_t bits, int line) const {
    const auto scale = bit_cast<float>(bits);
    const int outer = first_line_ + line;
    const int block = first_element_ / kTileSide;
    if (format_.blocking == Blocking::kLine) {
      if (outer < to_.grid.padded_outer) to_.float_scale(outer, block) = outer < to_.grid.outer ? scale : 0;
    } else if (format_.blocking == Blocking::kPart) {
      if (outer == 0 && block == 0) to_.float_scale(0, 0) = scale;
    } else if (line == 0 || (block + 1 == to_.grid.inner && block + line < to_.grid.padded_inner)) {
      to_.float_scale(first_line_ / kTileSide, block + line) = line == 0 ? scale : 0;
    }
  }

 private:
  Format format_;
  Rounding rounding_;
  bool columnwise_;
  int first_line_;
  int first_element_;
  PartCopy to_;
  float part_amax_ = 0;
  NvFp4Scaling nvfp4_scale_;
  uint64_t seed_ = 0;
};

}  // namespace turnout::quant
