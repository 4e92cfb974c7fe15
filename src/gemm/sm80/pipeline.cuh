// The main loops: one term of a tile, through the stages of shared memory.
//
// A step's copies start as soon as a stage is free, and one barrier for each step says both that it has
// arrived and that the step before has been read. Every loop adds the terms in the same order, and passes
// the same number of barriers, so the warps of a block may take different ones.
#pragma once

#include <cstdint>

#include "gemm/sm80/fragments.cuh"
#include "gemm/sm80/loaders.cuh"

namespace turnout::gemm::sm80 {

template <typename Shape>
__device__ __forceinline__ uint32_t stage_address(int stage) {
  return ptx::shared_address(tile_memory<Shape>().stages) + stage * Shape::kStageBytes;
}

template <typename Shape>
__device__ __forceinline__ int stage_after(int stage) {
  return stage + 1 == Shape::kStages ? 0 : stage + 1;
}

// Calls `body.operator()<the order of the right operand>()`.
template <typename Loader, typename Body>
__device__ __forceinline__ void dispatch_order(const Term& term, Body&& body) {
  if constexpr (Loader::kTakesLines) {
    if (!Loader::kTakesDepths || term.right_order == Order::kByLine)
      return body.template operator()<Order::kByLine>();
  }
  if constexpr (Loader::kTakesDepths) body.template operator()<Order::kByDepth>();
}

template <typename Shape, typename Loader>
__device__ __forceinline__ void copy_step(const Term& term, Loader& loader, int stage) {
  dispatch_order<Loader>(term, [&]<Order kRight>() {
#pragma unroll
    for (int slab = 0; slab < Slabs<Shape>::kAll; ++slab)
      loader.template copy<kRight>(stage_address<Shape>(stage), slab);
    loader.template advance<kRight>();
  });
}

// Starts the copies of a regular term into every stage but the last, which an epilogue may still use.
template <typename Shape, typename Loader>
__device__ __forceinline__ Loader start(const Job& job) {
  Loader loader(job);
#pragma unroll 1
  for (int stage = 0; stage < Shape::kStages - 1 && job.term.regular; ++stage) {
    copy_step<Shape>(job.term, loader, stage);
    ptx::cp_async_commit_group();
  }
  return loader;
}

template <typename Shape>
__device__ __forceinline__ void await_step() {
  ptx::cp_async_wait_group<Shape::kStages - 2>();
  sync_block();
}

// Whether any of this warp's accumulators is a result.
template <typename Shape>
__device__ __forceinline__ bool has_results(const Job& job) {
  const uint32_t thread = own_thread();
  const int col = warp_col<Shape>(thread);
  const int lines = job.term.right[col / Shape::kHalfCols].lines(job.term.right_order) - job.tile.first_line;
  return uniform(static_cast<int>(warp_row<Shape>(thread)) < job.tile.rows &&
                 col % Shape::kHalfCols < lines) != 0;
}

// For any term. Calls multiply(address of the stage, depth before the step, depth of the step).
template <typename Shape, typename Loader, typename Multiply>
__device__ __forceinline__ void run_steps_in_turn(const Job& job, Loader& loader, Multiply&& multiply) {
  using T = Loader::Element;
  constexpr int kAhead = (Shape::kStages - 1) * kStepDepth<T>;
  int stage = job.term.regular ? Shape::kStages - 1 : 0;
#pragma unroll 1
  for (int64_t next = job.term.regular ? 0 : -kAhead;; next += kStepDepth<T>) {
    await_step<Shape>();
    if (next >= job.depth.count) break;
    const auto done = static_cast<int>(next);
    if (job.term.regular) {
      copy_step<Shape>(job.term, loader, stage);
    } else if (done < job.depth.count - kAhead) {
      copy_irregular_step<T, Shape>(job, Loader::kLeftOrder,
                                    {job.depth.begin + done + kAhead, job.depth.count - done - kAhead},
                                    tile_memory<Shape>().stages[stage]);
    }
    ptx::cp_async_commit_group();
    stage = stage_after<Shape>(stage);
    if (done >= 0) multiply(stage_address<Shape>(stage), done, min(job.depth.count - done, kStepDepth<T>));
  }
}

// For a regular term. Each phase loads the fragments of the next while it multiplies its own, across the
// barrier too, so the tensor cores have work at hand when the warps leave it.
template <typename Shape, Order kRight, typename Loader, typename Sums>
__device__ __forceinline__ void run_overlapped_steps(int depth, Loader& loader, Sums& accumulators) {
  using T = Loader::Element;
  // On an H100, copies by line do best all at once, and wide ones by depth in two phases.
  constexpr int kCopyPhases = kRight == Order::kByDepth && std::is_same_v<Shape, WideTile> ? 2 : 1;
  constexpr int kSlabsInPhase = Slabs<Shape>::kAll / kCopyPhases;
  static_assert(kSlabsInPhase * kCopyPhases == Slabs<Shape>::kAll);
  const uint32_t thread = own_thread();
  const uint32_t first = uniform(stage_address<Shape>(0));
  const uint32_t last = first + (Shape::kStages - 1) * Shape::kStageBytes;
  Fragments<Shape> fragments;
  const auto copy = [&](uint32_t stage, int phase) {
    if (phase >= kCopyPhases) return;
#pragma unroll
    for (int slab = 0; slab < kSlabsInPhase; ++slab)
      loader.template copy<kRight>(stage, phase * kSlabsInPhase + slab);
    if (phase + 1 < kCopyPhases) return;
    ptx::cp_async_commit_group();
    loader.template advance<kRight>();
  };
  const auto run_phase = [&](uint32_t read, uint32_t write, int phase) {
    multiply_and_load<T, Loader::kLeftOrder, kRight>(fragments, accumulators, read, phase, thread,
                                                     [&] { copy(write, phase); });
  };
  // Returns whether another follows.
  const auto run_step = [&](uint32_t before, uint32_t stage, uint32_t after) {
#pragma unroll
    for (int phase = 1; phase < kPhases; ++phase) run_phase(stage, before, phase);
    await_step<Shape>();
    run_phase(after, stage, 0);
    return (depth -= kStepDepth<T>) > 0;
  };
  await_step<Shape>();
  load_fragments<T, Loader::kLeftOrder, kRight>(fragments, first, 0, thread);
  copy(last, 0);
  if constexpr (Shape::kStages == 2 && sizeof(T) == 2) {
    // Two steps at a time, in which the stages' addresses are constants.
#pragma unroll 1
    while (run_step(last, first, last) && run_step(first, last, first)) {
    }
  } else {
#pragma unroll 1
    for (uint32_t before = last, stage = first;;) {
      const uint32_t after = stage == last ? first : stage + Shape::kStageBytes;
      if (!run_step(before, stage, after)) break;
      before = stage;
      stage = after;
    }
  }
}

// The first `depth` of a step, on tensor cores.
template <typename Shape, typename Loader, typename Sums>
__device__ __forceinline__ void multiply_step(const Term& term, uint32_t stage, int depth,
                                              Sums& accumulators) {
  using T = Loader::Element;
  const uint32_t thread = own_thread();
#pragma unroll 1
  for (int phase = 0; phase * (kStepDepth<T> / kPhases) < depth; ++phase) {
    Fragments<Shape> fragments;
    dispatch_order<Loader>(term, [&]<Order kRight>() {
      load_fragments<T, Loader::kLeftOrder, kRight>(fragments, stage, phase, thread);
    });
    multiply_fragments<T>(fragments, accumulators);
  }
}

// Adds a term that has been started to the accumulators. Shared memory is free afterwards.
template <typename Loader, typename T, typename Shape>
__device__ __forceinline__ void multiply(const Job& job, bool allow_tf32, Loader& loader,
                                         Accumulators<T, Shape>& accumulators) {
  const bool on_tensor_cores = !std::is_same_v<T, float> || allow_tf32;
  const bool works = has_results<Shape>(job);
  if (works && on_tensor_cores && job.term.regular && job.depth.count >= kStepDepth<T>) {
    dispatch_order<Loader>(job.term, [&]<Order kRight>() {
      run_overlapped_steps<Shape, kRight>(job.depth.count, loader, accumulators.values);
    });
  } else {
    run_steps_in_turn<Shape>(job, loader, [&](uint32_t stage, int /*done*/, int depth) {
      if (!works) return;
      if (on_tensor_cores) return multiply_step<Shape, Loader>(job.term, stage, depth, accumulators.values);
      if constexpr (std::is_same_v<T, float>) {
        dispatch_order<Loader>(job.term, [&]<Order kRight>() {
          multiply_floats<Loader::kLeftOrder, kRight>(stage, depth, accumulators);
        });
      }
    });
  }
  sync_block();
}

}  // namespace turnout::gemm::sm80
