// Routing on the GPU for any E, k and groups, and for given ids: a warp owns a token, and its keys are in
// shared memory. The usual shapes go to the kernel in tuned.cu instead.
#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "router/tally.cuh"
#include "router/tuned.h"

namespace turnout::router {
namespace {

constexpr int kMaxWorkers = 16;
constexpr int kBlocksPerSm = 2;
constexpr int kClearingThreads = 256;
// A block of the tuned kernel routes this many tokens in one turn, and alone it needs no clearing of counts.
constexpr int kOneBlockTokens = 64;

__global__ void __launch_bounds__(kMaxWorkers* kWarpSize, kBlocksPerSm)
    route_any(const __grid_constant__ Route route, const __grid_constant__ Shares shares) {
  extern __shared__ uint32_t words[];  // the counts, then each worker's TokenScratch
  const Post post(shares);
  const Tally tally(route, shares, post, reinterpret_cast<int*>(words));
  ptx::await_previous_kernel();
  const TokenScratch scratch(route, words + route.experts() + post.warp * TokenScratch::words(route));
  for (int64_t index = post.part * post.workers + post.warp; index < route.sequence_length;
       index += shares.blocks_per_sequence * post.workers) {
    route_token(Lanes(kWarpSize), route, post.sequence * route.sequence_length + index, scratch, tally);
  }
  tally.close();
}

__global__ void __launch_bounds__(kClearingThreads) clear_counts(int32_t* counts, int64_t size) {
  ptx::await_previous_kernel();
  if (const int64_t index = int64_t{blockIdx.x} * kClearingThreads + threadIdx.x; index < size)
    counts[index] = 0;
}

}  // namespace

Shares share_out(void* stream, const Route& route, int min_tokens, int max_blocks) {
  const int64_t blocks =
      min_of(ceil_div<int64_t>(route.sequence_length, min_tokens), max_blocks / route.sequences);
  if (route.sequence_length <= kOneBlockTokens || blocks <= 1) return {1};
  const int64_t size = route.counts == nullptr ? 0 : route.sequences * route.experts();
  cuda::launch(clear_counts, {ceil_div<int64_t>(size, kClearingThreads), kClearingThreads}, stream,
               route.counts, size);
  return {static_cast<int>(blocks)};
}

void run_on_gpu(void* stream, const Route& route) {
  if (is_tuned(route)) return run_tuned(stream, route);
  const cuda::DeviceInfo& device = cuda::current_device();
  const int words = TokenScratch::words(route);
  const int spare_words = device.max_shared_bytes / static_cast<int>(sizeof(uint32_t)) - route.experts();
  const int workers = min_of(kMaxWorkers, spare_words / max_of(words, 1));
  const Shares shares = share_out(stream, route, workers, kBlocksPerSm * cuda::usable_sms());
  cuda::launch(route_any,
               {.blocks = route.sequences * shares.blocks_per_sequence,
                .threads = workers * kWarpSize,
                .shared_bytes = (route.experts() + workers * words) * sizeof(uint32_t)},
               stream, route, shares);
}

}  // namespace turnout::router
