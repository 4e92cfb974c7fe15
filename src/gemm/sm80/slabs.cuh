// How a step lies in shared memory.
//
// A stage holds the left operand and then the right one, in *slabs* of 32 runs of 128 bytes, of which each
// thread copies one 16-byte chunk. By line, a slab has the whole step of 32 lines. By depth it has 32 of the
// step's depths, for as many lines as 128 bytes hold. The chunks of a run are permuted, so that any eight
// that are read together lie in different banks.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/packed.cuh"
#include "cuda/ptx/block.cuh"
#include "gemm/sm80/terms.h"
#include "gemm/sm80/tiling.h"

namespace turnout::gemm::sm80 {

inline constexpr int kChunkBytes = 16;
inline constexpr int kRunChunks = kStepBytes / kChunkBytes;
inline constexpr int kSlabRuns = kTileThreads / kRunChunks;
inline constexpr int kSlabBytes = kSlabRuns * kStepBytes;

// Read anew at each use. Otherwise the compiler works out all that follows from it before the first tile, and
// keeps that in registers which the main loop needs.
__device__ __forceinline__ uint32_t own_thread() { return ptx::volatile_thread_index(); }

// Of a chunk, from the start of its slab, or of consecutive slabs by line.
template <typename T>
__device__ __forceinline__ uint32_t chunk_offset(Order order, uint32_t run, uint32_t chunk) {
  const uint32_t twist = std::is_same_v<T, float> && order == Order::kByDepth ? run % 4 * 2 : run % 8;
  return run * kStepBytes + (chunk ^ twist) * kChunkBytes;
}

// An element's place in a step.
struct Place {
  int line;
  int depth;

  __device__ __forceinline__ int run(Order order) const { return order == Order::kByLine ? line : depth; }
  __device__ __forceinline__ int along(Order order) const { return order == Order::kByLine ? depth : line; }
};

template <typename T>
__device__ __forceinline__ Place slab_origin(Order order, int slab) {
  constexpr int kDeep = kStepDepth<T> / kSlabRuns;
  if (order == Order::kByLine) return {slab * kSlabRuns, 0};
  return {slab / kDeep * kStepDepth<T>, slab % kDeep * kSlabRuns};
}

// A thread's chunk in each slab.
template <typename T>
struct OwnChunk {
  uint32_t thread = own_thread();

  // From the origin of the slab. Float32 lines are dealt out so that runs g, g + 8, g + 16 and g + 24 are
  // four consecutive lines, like those in a chunk by depth.
  __device__ __forceinline__ Place place(Order order) const {
    const int run = thread / kRunChunks;
    const int along = thread % kRunChunks * cuda::kVectorLength<T>;
    if (order == Order::kByDepth) return {along, run};
    return {std::is_same_v<T, float> ? run % 8 * 4 + run / 8 : run, along};
  }

  // From the origin of the operand.
  __device__ __forceinline__ Place place(Order order, int slab) const {
    const Place origin = slab_origin<T>(order, slab);
    return {origin.line + place(order).line, origin.depth + place(order).depth};
  }

  __device__ __forceinline__ uint32_t offset(Order order) const {
    return chunk_offset<T>(order, thread / kRunChunks, thread % kRunChunks);
  }
};

}  // namespace turnout::gemm::sm80
