// The eight warps that dequantize and multiply, and hand their accumulators to the epilogue.
#pragma once

#include "gemm/sm90/packed/low_sum.cuh"
#include "gemm/sm90/packed/tall_sum.cuh"

namespace turnout::gemm::packed::sm90 {

template <typename Format, bool kLow>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Launch& launch, int warp) : warp_(warp), reader_(launch) {}

  __device__ __forceinline__ void run() {
    const uint32_t own_chunk = kLow ? LowSum<Format>::own_chunk() : 0;
    for_each_job(reader_.launch(), [&](const Job& job, const Params& params) {
      const Tile tile{uniform(job.tile.group), job.tile.first_row, uniform(job.tile.rows),
                      uniform(job.tile.col)};
      const int quads = uniform(job.quads);
      if (8 * warp_ >= params.channels) return pass(steps_of(quads));
      const LaneLines<Format> lines(params, tile, warp_);
      if constexpr (kLow) {
        multiply<LowSum<Format>>(params, tile, lines, quads, own_chunk);
      } else if (tile.rows <= kMiddleRows) {
        multiply<TallSum<Format, kMiddleRows>>(params, tile, lines, steps_of(quads));
      } else {
        multiply<TallSum<Format, kMostTileRows>>(params, tile, lines, steps_of(quads));
      }
    });
  }

 private:
  template <typename Sum>
  __device__ __forceinline__ void multiply(const Params& params, const Tile& tile,
                                           const LaneLines<Format>& lines, auto... arguments) {
    Sum sum;
    sum.multiply(reader_, lines, arguments...);
    // Factors and biases are otherwise left to the epilogue, which has time to wait for them.
    if (params.adapter) {
      finish_columns<Format>(sum.accumulators,
                             {column_of<Format>(params, tile, 0, lines.channel, sum.mantissas[0]),
                              column_of<Format>(params, tile, 1, lines.channel, sum.mantissas[1])},
                             params.adapter, {tile.group, tile.first_row, tile.rows});
    } else if constexpr (Format::kHasMantissas) {
      scale_columns(sum.accumulators, sum.mantissas[0].value(), sum.mantissas[1].value());
    }
    hand_over([&](RowAccumulators* rows) {
#pragma unroll
      for (int i = 0; i < sizeof(sum.accumulators) / sizeof(float); ++i)
        rows[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][lines.channel + i / 2 % 2 * kChannels] =
            sum.accumulators[i];
    });
  }

  // For a warpgroup whose channels a tile does not use.
  __device__ __forceinline__ void pass(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, reader_.advance()) {
      reader_.wait_until_full();
      ptx::mbarrier_arrive_if(lane_index() == 0, reader_.empty_barrier());
    }
    hand_over([](RowAccumulators* /*rows*/) {});
  }

  __device__ __forceinline__ void hand_over(auto&& store) {
    SharedMemory& shared = shared_memory();
    handed_.wait_for_last_phase(shared.accumulators_empty);
    store(shared.accumulators);
    __syncwarp();
    handed_.arrive_once(shared.accumulators_full);
    handed_.advance();
  }

  const int warp_;
  StageReader<Format> reader_;
  PipelineState handed_{1};
};

template <typename Format, bool kLow>
struct Consumers {
  const Launch& launch;
  const int warp;

  __device__ __forceinline__ void run() const {
    if constexpr (!Format::kHasOffset) {
      Consumer<Format, kLow>(launch, warp).run();
    } else if (launch.products[0].format().has_zero_points) {
      Consumer<KnownZeroPoints<Format, true>, kLow>(launch, warp).run();
    } else {
      Consumer<KnownZeroPoints<Format, false>, kLow>(launch, warp).run();
    }
  }
};

template <typename Format>
using LowConsumer = Consumers<Format, true>;
template <typename Format>
using TallConsumer = Consumers<Format, false>;

}  // namespace turnout::gemm::packed::sm90
