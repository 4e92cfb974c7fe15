// The small kernels that run before the tiles: one block turns the sizes of splits into offsets, and then a
// block per band finds that band's split and clears what no tile will write.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "quant/jobs.h"

namespace turnout::quant {
namespace {

constexpr int kThreads = 256;

// As a kernel's parameter a list needs no copy from the host, so the call never waits and can be captured.
template <int kCapacity>
struct ListedSizes {
  int32_t sizes[kCapacity];
  __device__ int64_t load_index(int index) const { return sizes[index]; }
};

// The sum of `before` and the values of the block's threads up to this one. `before` then takes them all.
// CUB's scan would quadruple this file's compile time.
__device__ int64_t running_sum(int64_t value, int64_t& before) {
  __shared__ int64_t warp_sums[kThreads / 32];
  value = sum_up_to_lane(value);
  __syncthreads();  // the last call's readers are done
  if (lane_index() == 31) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  for (uint32_t warp = 0; warp < kThreads / 32; ++warp) {
    if (warp == threadIdx.x / 32) value += before;
    before += warp_sums[warp];
  }
  return value;
}

template <typename Sizes>
__global__ void __launch_bounds__(kThreads)
    fill_offsets(const __grid_constant__ Sizes sizes, QuantizedTensor out) {
  ptx::await_previous_kernel();
  const int64_t limit = out.rows;
  int64_t rows_before = 0;
  int64_t bands_before = 0;
  if (threadIdx.x == 0) out.offsets[0] = out.first_bands()[0] = 0;
  for (int chunk = 0; chunk < out.parts; chunk += kThreads) {
    const int part = chunk + threadIdx.x;
    const int64_t size = part < out.parts ? clamp<int64_t>(sizes.load_index(part), 0, limit) : 0;
    const int64_t end = running_sum(size, rows_before);
    const auto rows = static_cast<int>(min_of(end, limit) - min_of(end - size, limit));
    const int64_t end_band = running_sum(pieces(rows, kTileSide), bands_before);
    if (part < out.parts) {
      out.offsets[part + 1] = min_of(end, limit);
      out.first_bands()[part + 1] = end_band;
    }
  }
}

template <int kCapacity>
void launch_with_list(void* stream, std::span<const int64_t> sizes, const QuantizedTensor& out) {
  ListedSizes<kCapacity> list{};
  for (size_t i = 0; i < sizes.size(); ++i) list.sizes[i] = static_cast<int32_t>(sizes[i]);
  cuda::launch(fill_offsets<ListedSizes<kCapacity>>, {.threads = kThreads}, stream, list, out);
}

__device__ void clear_bytes(uint8_t* bytes, int64_t count) {
  const int64_t head = min_of<int64_t>(-reinterpret_cast<uintptr_t>(bytes) % 16, count);
  const int64_t vectors = (count - head) / 16;
  const int64_t tail = head + 16 * vectors + threadIdx.x;
  if (threadIdx.x < head) bytes[threadIdx.x] = 0;
  for (int64_t i = threadIdx.x; i < vectors; i += kThreads) reinterpret_cast<uint4*>(bytes + head)[i] = {};
  if (tail < count) bytes[tail] = 0;
}

__global__ void __launch_bounds__(kThreads)
    prepare(QuantizedTensor out, Part* part_of_band, uint32_t* measured_tiles) {
  ptx::await_previous_kernel();
  if (const int64_t part = int64_t{blockIdx.x} * kThreads + threadIdx.x; part < out.parts) {
    reset_part(out, part, false);
    reset_part(out, part, true);
    if (measured_tiles != nullptr) measured_tiles[part] = 0;
    if (measured_tiles != nullptr && part == 0) measured_tiles[out.parts] = 0;
  }
  const int band = blockIdx.x;
  if (!out.is_split || band >= out.bands) return;
  const Part part = out.part_of(band);
  if (part_of_band != nullptr && threadIdx.x == 0) part_of_band[band] = part;
  for_each_gap(out, part, band, false, clear_bytes);
  for_each_gap(out, part, band, true, clear_bytes);
}

}  // namespace

void fill_offsets_on_gpu(void* stream, std::span<const int64_t> host_sizes, const QuantizedTensor& out) {
  if (host_sizes.size() <= kThreads) return launch_with_list<kThreads>(stream, host_sizes, out);
  launch_with_list<kMaxHostSplits>(stream, host_sizes, out);
}

void fill_offsets_on_gpu(void* stream, const Matrix& sizes, const QuantizedTensor& out) {
  cuda::launch(fill_offsets<Matrix>, {.threads = kThreads}, stream, sizes, out);
}

void prepare_on_gpu(void* stream, const QuantizedTensor& out, Part* part_of_band, uint32_t* measured_tiles) {
  const int for_parts = out.row.global || out.col.global ? pieces(out.parts, kThreads) : 0;
  cuda::launch(prepare, {.blocks = max_of(for_parts, out.is_split ? out.bands : 0), .threads = kThreads},
               stream, out, part_of_band, measured_tiles);
}

}  // namespace turnout::quant
