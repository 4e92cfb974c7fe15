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
  return aligned && simple_global && size_of(job.out.first.dtype) == 2 &&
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

template <Family kFamily, Walk kWalk, typename T>
class Square {
 public:
  // Consecutive squares lie along a row of the output. Where codes are transposed only four do, so that a
  // warp moves whole sectors on both sides.
  TURNOUT_HOST_DEVICE Square(const Tile& tile, uint32_t index) {
    const bool turned = kWalk == Walk::kTransposed;
    row_ = tile.row +
           kSquareSide * static_cast<int>(turned ? index / 4 % kSquaresPerSide : index / kSquaresPerSide);
    col_ = tile.col +
           kSquareSide * static_cast<int>(turned ? index / 64 * 4 + index % 4 : index % kSquaresPerSide);
    rows_ = tile.part.rows - row_;
  }

  TURNOUT_HOST_DEVICE void dequantize(const DequantizeJob& job, const Part& part) {
    if (rows_ <= 0 || col_ >= job.from.cols) return;
    const Decoder<kFamily> decoder(job.from, part, kWalk != Walk::kRows, job.is_exact(part));
    load(decoder);
    if (element_bits(kFamily) == 8 && job.from.format.e5m2) return store<E5M2>(job.out, part);
    store<E4M3>(job.out, part);
  }

 private:
  using Codes = Words<kSquareSide * element_bits(kFamily) / 8>;

  TURNOUT_HOST_DEVICE void load(const Decoder<kFamily>& decoder) {
    const int line = kWalk == Walk::kRows ? row_ : col_;
    const int element = kWalk == Walk::kRows ? col_ : row_;
    const PartCopy& from = decoder.source();
    const bool turned = kWalk == Walk::kTransposed;
    const uint8_t* codes =
        from.codes + (turned ? col_ : row_) * from.pitch + (turned ? row_ : col_) * element_bits(kFamily) / 8;
    const auto* scales = decoder.stored_scale(line, element);
    const int64_t scale_step = decoder.scale_step();
    uint32_t stored[kSquareSide];
    TURNOUT_UNROLL
    for (int i = 0; i < kSquareSide; ++i, codes += from.pitch, scales += scale_step) {
      codes_[i] = turned || i < rows_ ? load_aligned<Codes>(codes) : Codes{};
      stored[i] = kWalk != Walk::kRows || i < rows_
                      ? load_aligned<typename Decoder<kFamily>::StoredScale>(scales)
                      : 0;
    }
    const auto to_scale = decoder.multiplying_rule(line);
    TURNOUT_UNROLL
    for (int i = 0; i < kSquareSide; ++i) scales_[i] = to_scale(stored[i]);
  }

  template <typename Fp8>
  TURNOUT_HOST_DEVICE void store(const MatrixStack& values, const Part& part) const {
    const int64_t pitch = values.first.row_stride;
    T* out = static_cast<T*>(values.first.data) + part.index * values.stride +
             (part.first_row + row_) * pitch + col_;
    Words<16> rows[kSquareSide];
    TURNOUT_UNROLL
    for (int i = 0; i < kSquareSide; i += 2) {
      float first[kSquareSide];
      float second[kSquareSide];
      decode<Fp8>(i, first);
      decode<Fp8>(i + 1, second);
      TURNOUT_UNROLL
      for (int j = 0; j < kSquareSide; ++j) {
        if (kWalk == Walk::kTransposed) {
          rows[j].words[i / 2] = round_pair<T>(first[j], second[j]);
        } else if (j % 2 == 0) {
          rows[i].words[j / 2] = round_pair<T>(first[j], first[j + 1]);
          rows[i + 1].words[j / 2] = round_pair<T>(second[j], second[j + 1]);
        }
      }
    }
    TURNOUT_UNROLL
    for (int i = 0; i < kSquareSide; ++i, out += pitch) {
      if (i < rows_) store_aligned(out, rows[i]);
    }
  }

  template <typename Fp8>
  TURNOUT_HOST_DEVICE void decode(int index, float (&values)[kSquareSide]) const {
    decode_codes<kFamily, Fp8>(codes_[index], values);
    TURNOUT_UNROLL
    for (int j = 0; j < kSquareSide; ++j)
      values[j] = rounded_product(values[j], scales_[kWalk == Walk::kColumns ? j : index]);
  }

  int row_;
  int col_;
  int rows_;  // of the part, from row_ on
  Codes codes_[kSquareSide] = {};
  float scales_[kSquareSide] = {};
};

}  // namespace turnout::quant
