// Dequantization to 16 bits at the memory limit, for aligned buffers. It gives the bits of decoder.h.
//
// A thread owns a square of 8x8 values. It starts all of its 16 loads, eight of codes and eight of scales,
// before it uses any, and each of its eight stores writes 16 bytes.
#pragma once

#include <cstdint>

#include "quant/decoder.h"

#ifdef __CUDACC__
#include "cuda/packed.cuh"
#endif

namespace turnout::quant {

inline constexpr int kSquareSide = 8;
inline constexpr int kSquaresPerSide = kTileSide / kSquareSide;
inline constexpr int kSquaresPerTile = kSquaresPerSide * kSquaresPerSide;

// The copy that is read: the row-wise one, or the column-wise one, whose codes only MXFP8 does not transpose.
enum class Walk : uint8_t { kRows, kColumns, kTransposed };

inline bool can_take_squares(const DequantizeJob& job) {
  const QuantizedTensor& from = job.from;
  const Copy& copy = from.copy(job.columnwise);
  const int piece = from.format.code_bytes(kSquareSide);
  const bool aligned = from.cols % kSquareSide == 0 && job.out.first.rows_aligned() &&
                       job.out.stride % kSquareSide == 0 && copy.codes.first.rows_aligned(piece) &&
                       copy.codes.stride % piece == 0;
  const bool simple_global = from.format.family != Family::kNvFp4 ||
                             (job.exact && job.exact_parts == nullptr) ||
                             (copy.global_kind != GlobalScale::kDivisor &&
                              (copy.global.cols == 1 || from.rows / copy.global.cols % kSquareSide == 0));
  const bool short_steps = max_of(max_of(job.out.first.row_stride, copy.codes.first.row_stride),
                                  copy.scales.first.row_stride) <= UINT32_MAX;
  return aligned && short_steps && simple_global && size_of(job.out.first.dtype) == 2 &&
         (!from.format.transposes(job.columnwise) || job.as_stored);
}

// Calls `body.operator()<kFamily, kWalk, T>()` for a job that can take squares.
template <typename Body>
void dispatch_squares(const DequantizeJob& job, Body&& body) {
  if (job.as_stored) return body.template operator()<Family::kNvFp4, Walk::kTransposed, BFloat16>();
  dispatch_half(job.out.first.dtype, [&]<typename T>() {
    if (job.columnwise) return body.template operator()<Family::kMxFp8, Walk::kColumns, T>();
    dispatch_family(job.from.format.family,
                    [&]<Family kFamily>() { body.template operator()<kFamily, Walk::kRows, T>(); });
  });
}

template <typename T>
TURNOUT_HOST_DEVICE uint32_t round_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  return cuda::pack_pair<T>(low, high);
#else
  return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16;
#endif
}

// The squares of one part.
template <Family kFamily, Walk kWalk, typename T>
class Squares {
 public:
  TURNOUT_HOST_DEVICE Squares(const DequantizeJob& job, const Part& part)
      : decoder_(job.from, part, kWalk != Walk::kRows, job.is_exact(part)),
        out_(static_cast<T*>(job.out.first.data) + part.index * job.out.stride +
             part.first_row * job.out.first.row_stride),
        out_pitch_(static_cast<uint32_t>(job.out.first.row_stride)),
        rows_(part.rows),
        cols_(job.from.cols),
        e5m2_(element_bits(kFamily) == 8 && job.from.format.e5m2) {}

  // Consecutive squares lie along a row of the output. Where codes are transposed only four do, so that a
  // warp moves whole sectors on both sides.
  TURNOUT_HOST_DEVICE void dequantize(const Tile& tile, uint32_t index) const {
    const int row = tile.row + kSquareSide * static_cast<int>(kTurned ? index / 4 % kSquaresPerSide
                                                                      : index / kSquaresPerSide);
    const int col = tile.col + kSquareSide * static_cast<int>(kTurned ? index / 64 * 4 + index % 4
                                                                      : index % kSquaresPerSide);
    if (row >= rows_ || col >= cols_) return;
    // Transposed codes come in whole runs.
    if (kTurned || rows_ - row >= kSquareSide) return move<kSquareSide>(row, col);
    if constexpr (!kTurned) {
      for (int single = row; single < rows_; ++single) move<1>(single, col);
    }
  }

 private:
  static constexpr bool kTurned = kWalk == Walk::kTransposed;
  using Codes = Words<kSquareSide * element_bits(kFamily) / 8>;

  // kRows rows of eight values.
  template <int kRows>
  TURNOUT_HOST_DEVICE void move(uint32_t row, uint32_t col) const {
    constexpr int kLines = kWalk == Walk::kRows ? kRows : kSquareSide;
    const auto line = static_cast<int>(kWalk == Walk::kRows ? row : col);
    const auto pitch = static_cast<uint32_t>(decoder_.source().pitch);
    const auto scale_step = static_cast<uint32_t>(decoder_.scale_step());
    const uint8_t* first_codes = decoder_.source().codes + uint64_t{kTurned ? col : row} * pitch +
                                 (kTurned ? row : col) / (8 / element_bits(kFamily));
    const auto* first_scale = decoder_.stored_scale(line, static_cast<int>(kWalk == Walk::kRows ? col : row));
    Codes codes[kSquareSide];
    uint32_t stored[kLines];
    TURNOUT_UNROLL
    for (uint64_t i = 0; i < kRows; ++i) codes[i] = load_aligned<Codes>(first_codes + i * pitch);
    TURNOUT_UNROLL
    for (uint64_t i = 0; i < kLines; ++i)
      stored[i] = load_aligned<typename Decoder<kFamily>::StoredScale>(first_scale + i * scale_step);

    const auto to_scale = decoder_.multiplying_rule(line);
    const auto store = [&]<typename Fp8>() {
      float decoded[kSquareSide][kSquareSide];
      TURNOUT_UNROLL
      for (int i = 0; i < kRows; ++i) {
        decode_codes<kFamily, Fp8>(codes[i], decoded[i]);
        if constexpr (kFamily == Family::kInt4) {
          const float zero = decoder_.zero_point(line + i, static_cast<int>(col));
          TURNOUT_UNROLL
          for (float& value : decoded[i]) value -= zero;
        }
      }
      T* out = out_ + uint64_t{row} * out_pitch_ + col;
      TURNOUT_UNROLL
      for (uint64_t i = 0; i < kRows; ++i) {
        const auto value = [&](uint64_t j) {
          return rounded_product(kTurned ? decoded[j][i] : decoded[i][j],
                                 to_scale(stored[kWalk == Walk::kRows ? i : j]));
        };
        Words<16> pairs;
        TURNOUT_UNROLL
        for (uint64_t j = 0; j < kSquareSide / 2; ++j)
          pairs.words[j] = round_pair<T>(value(2 * j), value(2 * j + 1));
        store_aligned(out + i * out_pitch_, pairs);
      }
    };
    if (e5m2_) return store.template operator()<E5M2>();
    store.template operator()<E4M3>();
  }

  Decoder<kFamily> decoder_;
  T* out_;
  uint32_t out_pitch_;
  int rows_;
  int cols_;
  bool e5m2_;
};

}  // namespace turnout::quant
