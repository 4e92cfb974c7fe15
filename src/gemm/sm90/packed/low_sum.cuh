// A tile's sum with mma.sync, for 8 rows. That gives wgmma's bits, holds up a warp for less time, and needs
// so few registers that two blocks fit on an SM.
#pragma once

#include "gemm/sm90/packed/stage_reader.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename Format>
struct LowSum {
  float accumulators[kLowRows / 2] = {};
  Mantissa mantissas[2];

  // `own_chunk` is own_chunk(), kept from one tile to the next.
  __device__ __forceinline__ void multiply(StageReader<Format>& reader, const LaneLines<Format>& lines,
                                           int quads, uint32_t own_chunk) {
    Pieces first = reader.read_first(lines, 0);
    const quant::Format& format = reader.format();
    int step = 1;
    const auto take_step = [&](auto&& multiply_half) {
      const uint32_t x = reader.rows();
      const uint32_t empty = reader.empty_barrier();
      const Pieces second = reader.read_second(lines, step - 1, first);
      multiply_half.template operator()<0>(first, x);
      reader.advance();
      if (2 * step < quads) first = reader.read_first(lines, step);
      multiply_half.template operator()<1>(second, x);
      __syncwarp();
      ptx::mbarrier_arrive_if(lane_index() == 0, empty);
    };
    // Whole steps with moderate scales have a loop of their own, since a lone warp waits out every branch.
    if constexpr (Format::kHasMantissas) {
      const int plain_quads = reader.launch().keeps_powers ? quads : 0;
#pragma unroll 1
      for (; 2 * step <= plain_quads && are_moderate(first); ++step) {
        take_step([&]<int kQuad>(const Pieces& pieces, uint32_t x) {
          multiply_octets<kQuad, Way::kConvert>(pieces, x, own_chunk, format);
        });
      }
    }
#pragma unroll 1
    for (; 2 * step <= quads + 1; ++step) {
      take_step([&]<int kQuad>(const Pieces& pieces, uint32_t x) {
        if (kQuad == 0 || 2 * step <= quads) multiply_quad<kQuad>(pieces, x, own_chunk, format);
      });
    }
  }

  // Where in EightRows lies the first chunk that the lane gives to ldmatrix. It is opaque, or ptxas would
  // work it out again in every step.
  __device__ __forceinline__ static uint32_t own_chunk() {
    const uint32_t row = lane_index() % 8;
    return __shfl_sync(kAllLanes, row * 128 + (lane_index() / 8 ^ row) * 16, lane_index());
  }

 private:
  using T = Format::Value;

  // What is done to the codes.
  enum class Way : uint8_t { kConvert, kDequantize, kMend };

  __device__ __forceinline__ static bool are_moderate(const Pieces& pieces) {
    return __all_sync(kAllLanes, Mantissa::is_moderate<T>(pieces.scales[0].scale) &
                                     Mantissa::is_moderate<T>(pieces.scales[1].scale));
  }

  template <int kQuad>
  __device__ __forceinline__ void multiply_quad(const Pieces& pieces, uint32_t x, uint32_t own_chunk,
                                                const quant::Format& format) {
    const auto& [low, high] = pieces.scales;
    if (Format::kMayBeUnusual &&
        __any_sync(kAllLanes, Format::is_unusual(low, format) || Format::is_unusual(high, format)))
      return multiply_octets<kQuad, Way::kMend>(pieces, x, own_chunk, format);
    multiply_octets<kQuad, Way::kDequantize>(pieces, x, own_chunk, format);
  }

  template <int kQuad, Way kWay>
  __device__ __forceinline__ void multiply_octets(const Pieces& pieces, uint32_t x, uint32_t own_chunk,
                                                  const quant::Format& format) {
    if constexpr (Format::kHasMantissas && kQuad == 0)
      scale_columns(accumulators, mantissas[0].move_to(pieces.scales[0].scale, kWay == Way::kConvert),
                    mantissas[1].move_to(pieces.scales[1].scale, kWay == Way::kConvert));
    uint32_t rows[Format::kOctets][4];
#pragma unroll
    for (int octet = 0; octet < Format::kOctets; ++octet) {
      const int fours = Format::kOctets * kQuad + octet;  // of chunks
      ptx::ldmatrix_x4<false>(rows[octet], x + (own_chunk ^ fours % 2 * 64) + fours / 2 * 1024);
    }
#pragma unroll
    for (int octet = 0; octet < Format::kOctets; ++octet) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (kWay == Way::kConvert) {
          Format::convert(pieces.codes[half], octet, pairs[half]);
        } else {
          Format::dequantize(pieces.codes[half], octet, pieces.scales[half], format, pairs[half]);
          if (kWay == Way::kMend)
            Format::mend(pieces.codes[half], octet, pieces.scales[half], format, pairs[half]);
        }
      }
      const auto& [low, high] = pairs;
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        ptx::mma_m16n8k16<T>(accumulators, {low[i], high[i], low[i + 1], high[i + 1]}, rows[octet][i],
                             rows[octet][i + 1]);
    }
  }
};

}  // namespace turnout::gemm::packed::sm90
