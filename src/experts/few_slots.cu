// One block, with a thread for each slot and for each expert. It runs two stable counting sorts, one step
// apart: of the slots by expert, and of the experts by falling size.
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "dispatch/peers.cuh"
#include "experts/few_slots.h"
#include "experts/fewest_slots.cuh"
#include "experts/slot_work.h"

namespace turnout::experts {
namespace {

// On an H100, comparing takes 1.8 µs for 8 slots and 2.6 for 32, and the counting sorts 2.3 for both.
constexpr int kMostComparedSlots = 16;
static_assert(kMostComparedSlots <= Comparison::kMaxSlots);

constexpr int kWarpsInWord = 4;  // A warp's count takes a byte.

// Thread i holds item i. Buckets run from 0 to `last`, and thread b adds up bucket b. The last one needs no
// thread, since nothing follows it. All threads take each step, with a barrier before the next.
class BlockSort {
 public:
  // `memory` has words(items, last) zeros.
  __device__ BlockSort(int32_t* memory, int items, int last)
      : warp_totals_(memory), ends_(memory + kWarpSize), counts_(ends_ + last), items_(items), last_(last) {}

  TURNOUT_HOST_DEVICE static int words(int items, int last) {
    return kWarpSize + last + words_of_bucket(items) * (last + 1);
  }

  __device__ void count(int bucket) {
    const bool has_item = static_cast<int>(threadIdx.x) < items_;
    const uint32_t peers = dispatch::lanes_with(has_item ? bucket : -1, last_ + 1);
    bucket_ = has_item ? bucket : 0;
    rank_ = __popc(peers & ((1U << lane_index()) - 1));
    if (has_item && rank_ == 0) {
      auto* bytes = reinterpret_cast<uint8_t*>(&word(warp_index() / kWarpsInWord, bucket));
      bytes[warp_index() % kWarpsInWord] = __popc(peers);
    }
  }

  // Returns the size of this thread's bucket.
  __device__ int add_up() const {
    const int bucket = threadIdx.x;
    const int size = bucket < last_ ? in_warps(words_of_bucket(items_) * kWarpsInWord, bucket) : 0;
    const int end = sum_up_to_lane(size);
    if (bucket < last_) ends_[bucket] = end;
    if (lane_index() == kWarpSize - 1) warp_totals_[warp_index()] = end;
    return size;
  }

  __device__ int place() {
    const int total = warp_totals_[lane_index()];
    before_warp_ = sum_up_to_lane(total) - total;
    const int warps = static_cast<int>(threadIdx.x) < items_ ? warp_index() : 0;
    return begin_of(bucket_) + in_warps(warps, bucket_) + rank_;
  }

  // After place(), in the same step.
  __device__ int begin_of(int bucket) const {
    const int previous = max(bucket - 1, 0);
    const int earlier_warps = __shfl_sync(kAllLanes, before_warp_, previous / kWarpSize);
    return bucket > 0 ? earlier_warps + ends_[previous] : 0;
  }

 private:
  TURNOUT_HOST_DEVICE static int words_of_bucket(int items) {
    return (items + kWarpSize * kWarpsInWord - 1) / (kWarpSize * kWarpsInWord);
  }

  __device__ int32_t& word(int index, int bucket) const { return counts_[index * (last_ + 1) + bucket]; }

  // The items of a bucket that the first `warps` hold.
  __device__ int in_warps(int warps, int bucket) const {
    constexpr int kOnes = 0x01010101;
    int sum = 0;
#pragma unroll
    for (int index = 0; index < kWarpSize / kWarpsInWord; ++index) {
      const int bytes = min(warps - index * kWarpsInWord, kWarpsInWord);
      if (bytes > 0) sum = __dp4a(word(index, bucket), kOnes >> (8 * (kWarpsInWord - bytes)), sum);
    }
    return sum;
  }

  int32_t* warp_totals_;
  int32_t* ends_;  // of each bucket, from the first of its warp's
  int32_t* counts_;
  int items_;
  int last_;
  int bucket_ = 0;
  int rank_ = 0;         // among the warp's items of that bucket
  int before_warp_ = 0;  // the items in the buckets of the warps before this lane's number
};

TURNOUT_HOST_DEVICE int shared_words(int slots, int experts) {
  return BlockSort::words(slots, experts) + BlockSort::words(experts, slots);
}

__global__ void __launch_bounds__(FewSlots::kMost) sort_few_slots(const __grid_constant__ FewSlots few) {
  extern __shared__ int32_t memory[];
  const int index = threadIdx.x;
  const int slots = few.groups.rows;
  const int experts = few.groups.count;
  BlockSort by_expert(memory, slots, experts);
  BlockSort by_size(memory + BlockSort::words(slots, experts), experts, slots);
  for (int i = index; i < shared_words(slots, experts); i += blockDim.x) memory[i] = 0;
  __syncthreads();
  ptx::await_previous_kernel();

  const int expert = index < slots ? local_id(few.plan, few.expert_map, index) : 0;
  by_expert.count(expert);
  __syncthreads();

  const int rows = by_expert.add_up();
  by_size.count(slots - rows);
  __syncthreads();

  by_size.add_up();
  const int row = by_expert.place();
  const int begin = by_expert.begin_of(min(index, experts));
  const int end = by_expert.begin_of(experts);
  if (index < slots) {
    few.plan.order[row] = index;
    few.plan.position[index] = expert < experts ? row : -1;
  }
  __syncthreads();

  const int place = by_size.place();
  const int occupied = by_size.begin_of(slots);
  if (index < experts) few.groups.enter(place, {index, begin, rows});
  if (index == 0) *few.groups.summary = {0, end, occupied, 0};
}

}  // namespace

void sort_on_gpu(void* stream, const FewSlots& few) {
  const int slots = few.groups.rows;
  const int experts = few.groups.count;
  const int threads = round_up(max_of(slots, experts), kWarpSize);
  if (slots <= kMostComparedSlots)
    return cuda::launch(compare_slots, {.threads = threads}, stream, Comparison{few});
  cuda::launch(sort_few_slots,
               {.threads = threads, .shared_bytes = shared_words(slots, experts) * sizeof(int32_t)}, stream,
               few);
}

}  // namespace turnout::experts
