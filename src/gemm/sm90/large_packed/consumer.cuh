// The two warpgroups that dequantize and multiply. Each has 128 columns of a tile, as two *fragments* of 64
// for wgmma, and all of its rows. A warp has 32 consecutive columns, and a lane two in each fragment.
//
// `Weights` (fprop.cuh or dgrad.cuh) turns a warp's share of the codes into wgmmas:
//   begin(tile, columns, stored column)      asks global memory for what the tile needs first;
//   multiply(part, step, stages, accumulators, once_started)
//                                            leaves one group of wgmmas in flight, and calls once_started()
//                                            when those of the step before have retired;
//   factors(stored column)                   of the lane's four columns, once the sum is complete;
//   column_of(i)                             the lane's column i, among its warp's;
//   stage(accumulators, address)             rounds them, and stores them as rows.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "gemm/device/packed/columns.cuh"
#include "gemm/sm90/large_packed/pipeline.cuh"

namespace turnout::gemm::sm90::large_packed {

// Runs of 16 terms lie 32 bytes apart, and descriptors count in 16 bytes.
__device__ __forceinline__ uint64_t rows_at(uint64_t descriptor, int run) {
  return descriptor + run / 4 * (kRowBytes / 16) + run % 4 * 2;
}

// Within the main loop, by a ratio for each of the lane's columns. The other warpgroup keeps the tensor cores
// busy meanwhile.
template <int kCount>
__device__ __forceinline__ void scale_accumulators(float (&accumulators)[2][kCount],
                                                   const float (&ratios)[4]) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int fragment = 0; fragment < 2; ++fragment) {
    ptx::pin(accumulators[fragment]);
    packed::scale_columns(accumulators[fragment], ratios[2 * fragment], ratios[2 * fragment + 1]);
    ptx::pin(accumulators[fragment]);
  }
}

template <typename Weights>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Launch& launch, int warp)
      : launch_(launch),
        params_(launch.product),
        warp_(warp),
        weights_(launch, warp),
        tiles_(launch.product) {}

  __device__ __forceinline__ void run() {
    for (look_ahead();;) {
      const Tile tile = tiles_.wait();
      if (tile.steps == Tile::kNoMore) return;
      if (warp_ >= 4 && !is_wide(params_, tile.n)) {
        pass(parts_of(launch_, tile));
      } else if (tile.height > kBoxSide) {
        multiply<kTileM>(parts_of(launch_, tile));
      } else {
        multiply<kBoxSide>(parts_of(launch_, tile));
      }
    }
  }

 private:
  using Format = Weights::Format;

  // What a tile first needs of global memory is on its way while the one before it is staged.
  __device__ __forceinline__ void look_ahead() {
    const Tile tile = tiles_.wait();
    const WarpColumns own(params_, tile, warp_);
    if (tile.steps == Tile::kNoMore) return;
    stored_.load_bias(params_.bias, tile.group, own.index(params_, lane_index()), lane_index() < own.count);
    weights_.begin(tile, own, stored_);
  }

  // The tile is read again afterwards, since the main loop has no registers to spare for it.
  template <int kRows>
  __device__ __forceinline__ void multiply(int parts) {
    float accumulators[2][kRows / 2] = {};
    uint32_t last_empty = 0;  // the barrier of the last step's stage
    const auto release = [&] {
      ptx::mbarrier_arrive_if((last_empty != 0) & (lane_index() == 0), last_empty);
    };
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
#pragma unroll 1
      for (int step = 0; step < launch_.steps; ++step, stages_.advance()) {
        weights_.multiply(part, step, stages_, accumulators, release);
        last_empty = stages_.empty_barrier();
      }
    }
    cute::warpgroup_wait<0>();
    ptx::pin(accumulators[0]);
    ptx::pin(accumulators[1]);
    release();

    const Tile tile = next_tile(tiles_);
    const WarpColumns own(params_, tile, warp_);
    const float bias = stored_.bias(params_.bias);
    float factors[4];
    weights_.factors(stored_, factors);
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      const auto column = [&](int i) -> packed::Column {
        return {own.index(params_, Weights::column_of(i)), factors[i],
                __shfl_sync(kAllLanes, bias, Weights::column_of(i))};
      };
      packed::finish_columns<Format>(accumulators[fragment], {column(2 * fragment), column(2 * fragment + 1)},
                                     launch_.adapter, {tile.group, tile.m, tile.height});
    }
    look_ahead();
    staged_.wait_for_last_phase(memory().staging_empty);
    Weights::stage(accumulators, staging_address(warp_ / 4, 0) + warp_ % 4 * kWarpSize * 2);
    hand_over();
  }

  // For a warpgroup with no columns in a tile.
  __device__ __forceinline__ void pass(int parts) {
#pragma unroll 1
    for (int steps = parts * launch_.steps; steps > 0; --steps, stages_.advance()) {
      stages_.wait_until_full();
      ptx::mbarrier_arrive_if(lane_index() == 0, stages_.empty_barrier());
    }
    tiles_.release();
    look_ahead();
    staged_.wait_for_last_phase(memory().staging_empty);
    hand_over();
  }

  __device__ __forceinline__ void hand_over() {
    staged_.arrive(memory().staging_full);
    staged_.advance();
  }

  const Launch& launch_;
  const Params& params_;
  const int warp_;
  Weights weights_;
  TileQueue tiles_;
  packed::StoredColumn<Format> stored_;  // lane l's is the warp's column l
  Stages stages_{Format::kQuadElements};
  PipelineState staged_{1};
};

}  // namespace turnout::gemm::sm90::large_packed
