// How a consumer goes through the steps of a tile, in either pass.
//
// Instruction slots bound this loop: beside the wgmmas there is room for about 45 instructions of each warp
// for every two of its wgmmas, and the warps that load share the schedulers.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "gemm/device/packed/columns.cuh"
#include "gemm/sm90/large_packed/pipeline.cuh"

namespace turnout::gemm::sm90::large_packed {

// Runs of 16 terms lie 32 bytes apart, and descriptors count in 16 bytes.
__device__ __forceinline__ uint64_t rows_at(uint64_t descriptor, int run) {
  return descriptor + run / 4 * (kRowBytes / 16) + run % 4 * 2;
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int i) {
  return i < 2 ? (i == 0 ? words.x : words.y) : (i == 2 ? words.z : words.w);
}

// By a ratio for each of the lane's columns, between two turns.
template <int kCount>
__device__ __forceinline__ void scale_accumulators(float (&accumulators)[2][kCount],
                                                   const float (&ratios)[4]) {
#pragma unroll
  for (int fragment = 0; fragment < 2; ++fragment) {
    ptx::pin(accumulators[fragment]);
    packed::scale_columns(accumulators[fragment], ratios[2 * fragment], ratios[2 * fragment + 1]);
    ptx::pin(accumulators[fragment]);
  }
}

// The tensor cores get nothing from a warpgroup while it rescales. So with 8-bit codes the two begin their
// turns alternately, and each covers the other's gap.
class Alternation {
 public:
  __device__ __forceinline__ explicit Alternation(int warpgroup)
      : warpgroup_(warpgroup), phase_(warpgroup ^ 1) {}

  __device__ __forceinline__ void enter() const { ptx::mbarrier_wait(barrier(warpgroup_), phase_); }
  // In a tile that is not wide, the first warpgroup is alone and may enter again at once.
  __device__ __forceinline__ void leave(bool wide) {
    ptx::mbarrier_arrive_if(wide & (lane_index() == 0), barrier(warpgroup_ ^ 1));
    phase_ ^= wide;
  }

 private:
  __device__ __forceinline__ static uint32_t barrier(int warpgroup) {
    return ptx::shared_address(memory().may_begin + warpgroup);
  }

  const int warpgroup_;
  uint32_t phase_;
};

// A warp's share of a tile, as its main loop sees it. That loop has two parts for each step:
//
//   prepare(step)                  reads from the full stage, and dequantizes for the first two wgmmas;
//   multiply(step, once_started)   calls once_started() when the wgmmas of the step before have retired.
//
// With 8-bit codes, both may leave a turn's scales whole to the accumulators. The time between two turns is
// dear, so the step before a turn says whether they may, and only the first turn's own step does.
// look_ahead() reads that from the full stage, and prepare() of an odd step calls it. may_keep_powers() is
// the same in all of a warpgroup.
//
// No wgmma is in flight between *turns* of one or two steps, which is where the accumulators are rescaled.
// Otherwise ptxas would also keep the operands of each format's last wgmmas in registers throughout the
// kernel. For that reason, branches that start different wgmmas wait for them before they meet.
template <int kCount>
struct Sum {
  const Launch& launch;
  const int warp;
  const Tile& tile;
  const bool wide;
  Stages& stages;
  Alternation& alternation;
  float (&accumulators)[2][kCount];
  float (&factors)[4];  // that the lane's columns still lack afterwards

  // Takes each step as a turn.
  __device__ __forceinline__ void run_singly(auto& loop) const {
    for_each_part([&](int steps) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        stages.wait_until_full();
        loop.prepare(step);
        loop.multiply(step, [] {});
        end_turn(leave_stage());
      }
    });
  }

  // For 8-bit codes. A branch between wgmmas costs a twentieth of the time, so the turns that leave their
  // scales' powers to the accumulators have a loop of their own, up to the first that may not.
  template <bool kMayKeepPowers>
  __device__ __forceinline__ void run_in_pairs(auto& loop) const {
    for_each_part([&](int steps) {
      int turn = 0;
      if constexpr (kMayKeepPowers) {
        stages.wait_until_full();
        loop.template look_ahead<true>();
        if (loop.may_keep_powers()) turn = run_turns<true>(loop, 0, steps);
      }
      if (2 * turn < steps) run_turns<false>(loop, turn, steps);
    });
  }

  __device__ __forceinline__ void wait_for_wgmmas() const {
    cute::warpgroup_wait<0>();
    ptx::pin(accumulators[0]);
    ptx::pin(accumulators[1]);
  }

 private:
  __device__ __forceinline__ void for_each_part(auto&& body) const {
    const int steps = launch.steps;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int part = 0; part < launch.summed_parts(); ++part) body(steps);
  }

  // Returns the first turn that it has not taken. Each is prepared while the last wgmmas before it run.
  template <bool kKeepsPowers>
  __device__ __forceinline__ int run_turns(auto& loop, int turn, int steps) const {
    stages.wait_until_full();
    loop.template prepare<kKeepsPowers>(2 * turn);
    alternation.enter();
#pragma unroll 1
    for (;; ++turn) {
      loop.template multiply<kKeepsPowers>(2 * turn, [&] { alternation.leave(wide); });
      const auto end_with = [&](uint32_t empty) {
        end_turn(empty);
        return turn + 1;
      };
      const uint32_t first = leave_stage();
      if (2 * turn + 1 == steps) return end_with(first);
      stages.wait_until_full();
      loop.template prepare<kKeepsPowers>(2 * turn + 1);
      loop.template multiply<kKeepsPowers>(2 * turn + 1, [&] { release(first); });
      const uint32_t second = leave_stage();
      if ((2 * turn + 2 == steps) | (kKeepsPowers && !loop.may_keep_powers())) return end_with(second);
      stages.wait_until_full();
      loop.template prepare<kKeepsPowers>(2 * turn + 2);
      alternation.enter();
      end_turn(second);
    }
  }

  // Returns the barrier by which to release it.
  __device__ __forceinline__ uint32_t leave_stage() const {
    const uint32_t empty = stages.empty_barrier();
    stages.advance();
    return empty;
  }
  __device__ __forceinline__ static void release(uint32_t empty) {
    ptx::mbarrier_arrive_if(lane_index() == 0, empty);
  }
  __device__ __forceinline__ void end_turn(uint32_t empty) const {
    wait_for_wgmmas();
    release(empty);
  }
};

}  // namespace turnout::gemm::sm90::large_packed
