// A warp's products for one tile. Lane 4g + q dequantizes pieces q and q + 4 of channel g's two lines. The
// accumulators lie as columns.cuh says, and those of rows that the tile lacks are never stored.
#pragma once

#include "gemm/sm80/streaming/row_loader.cuh"

namespace turnout::gemm::packed::streaming {

using Accumulators = float[kTileRows / 2];

// Of the lane's row among eight.
__device__ __forceinline__ int row_to_read(const Params& params, const Work& work, int eight) {
  return params.source == Source::kSlots ? warp_index() : min(8 * eight + lane_index() / 4, work.rows - 1);
}

template <typename Format>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Params& params, const Work& work)
      : params_(params),
        eights_(uniform(params.source == Source::kSlots ? 1 : ceil_div(work.rows, 8))),
        pieces_{opaque(channel() * kStepBytes + place_of_piece(channel(), lane_index() % 4)),
                opaque(channel() * kStepBytes + place_of_piece(channel(), lane_index() % 4 + 4))} {
#pragma unroll
    for (int eight = 0; eight < kTileRows / 8; ++eight)
      rows_[eight] =
          opaque(row_to_read(params, work, eight) * Rows::kRowBytes + Rows::place_of(0, 0, lane_index() % 4));
    // Tiles lie a multiple of four lines apart, so the skews stay.
#pragma unroll
    for (int half = 0; half < 2; ++half)
      scales_[half] = {params.halves[half].scales, work.group,
                       line_of(params, work.first_output, half, channel()).index, 8 * half + channel(),
                       params.scales_in_words};
  }

  __device__ __forceinline__ void begin() { mantissas_[0] = mantissas_[1] = {}; }

  __device__ __forceinline__ void multiply(int step, uint32_t strip, uint32_t rows,
                                           Accumulators& accumulators) {
    Quad quads[2];
    bool unusual = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2;
      Quad& quad = quads[i / 2];
      quad.scales[half] = Format::kHasMantissas && i >= 2
                              ? quads[0].scales[half]
                              : scales_[half].read(params_.halves[0].scales,
                                                   strip + offsetof(StripMemory, scales), step, i / 2);
      quad.pieces[half] = ptx::ld_shared_v4(strip + pieces_[i / 2] + 8 * half * kStepBytes);
      unusual |= Format::is_unusual(quad.scales[half], params_.format());
    }
    float2 ratios{1, 1};
    if constexpr (Format::kHasMantissas)
      ratios = {mantissas_[0].move_to(quads[0].scales[0].scale),
                mantissas_[1].move_to(quads[0].scales[1].scale)};
    if (Format::kMayBeUnusual && __any_sync(kAllLanes, unusual)) {
      multiply_quads<4, true>(quads, ratios, rows, accumulators);
    } else if (eights_ == 1) {
      multiply_quads<1, false>(quads, ratios, rows, accumulators);
    } else if (eights_ == 2) {
      multiply_quads<2, false>(quads, ratios, rows, accumulators);
    } else {
      multiply_quads<4, false>(quads, ratios, rows, accumulators);
    }
  }

  // `global` is the line's, if the format has any.
  __device__ __forceinline__ float factor(int half, float global) const {
    if constexpr (Format::kFamily == Family::kNvFp4)
      return Format::kShortfall * params_.halves[half].scales.factor_of(global);
    return Format::kShortfall * mantissas_[half].value();
  }

 private:
  using T = Format::Value;
  using Rows = RowLoader<Format>;

  // The lane's part of it, in either half.
  struct Quad {
    uint4 pieces[2];
    StoredScales scales[2];
  };

  __device__ __forceinline__ static int channel() { return lane_index() / 4; }

  template <int kEights, bool kMend>
  __device__ __forceinline__ void multiply_quads(const Quad (&quads)[2], float2 ratios, uint32_t rows,
                                                 Accumulators& accumulators) const {
#pragma unroll
    for (int i = 0; i < 4 * kEights && Format::kHasMantissas; ++i)
      accumulators[i] *= i / 2 % 2 == 0 ? ratios.x : ratios.y;
#pragma unroll
    for (int i = 0; i < 2 * Format::kOctets; ++i) {
      const Quad& quad = quads[i / Format::kOctets];
      const int octet = i % Format::kOctets;
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Format::dequantize(quad.pieces[half], octet, quad.scales[half], params_.format(), pairs[half]);
        if (kMend) Format::mend(quad.pieces[half], octet, quad.scales[half], params_.format(), pairs[half]);
      }
      const auto& [low, high] = pairs;
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const uint4 x =
            ptx::ld_shared_v4(rows + rows_[eight] + Rows::place_of(i / Format::kOctets, octet, 0));
        multiply_eight<T>(accumulators, eight, {low[0], high[0], low[1], high[1]}, {x.x, x.y});
        multiply_eight<T>(accumulators, eight, {low[2], high[2], low[3], high[3]}, {x.z, x.w});
      }
    }
  }

  const Params& params_;
  const int eights_;
  const uint32_t pieces_[2];  // where in a strip they lie, in the first half
  uint32_t rows_[kTileRows / 8];
  ScaleReader<Format, StripScales, Format::kStepElements> scales_[2];
  Mantissa mantissas_[2];
};

// Only one token has plain weights here. The terms keep their order, as in the kernels for more rows.
template <typename T>
class Multiplier<Plain<T>> {
 public:
  __device__ __forceinline__ Multiplier(const Params& params, const Work& work)
      : row_(opaque(warp_index() * row_bytes(16) + lane_index() / 8 * 16)),
        piece_(opaque(lane_index() % kStripLines * kStepBytes +
                      place_of_piece(lane_index() % 8, lane_index() / 16))) {}

  __device__ __forceinline__ void begin() {}

  __device__ __forceinline__ void multiply(int /*step*/, uint32_t strip, uint32_t rows,
                                           Accumulators& accumulators) const {
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      uint32_t x[4];
      ptx::ldmatrix_x4<false>(x, rows + row_ + quad * kQuadBytes);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        uint32_t weights[4];
        ptx::ldmatrix_x4<false>(weights, strip + (piece_ ^ (4 * quad + i) * kPieceBytes));
        multiply_eight<T>(accumulators, 0, weights, {x[i], x[i + 1]});
      }
    }
  }

  __device__ __forceinline__ float factor(int /*half*/, float /*global*/) const { return 1; }

 private:
  const uint32_t row_;
  const uint32_t piece_;
};

}  // namespace turnout::gemm::packed::streaming
