// Routing with each row in registers. A team of 8, 16 or 32 lanes owns a token, and lane j ends up with its
// j-th choice. There is one block for each SM, which keeps the additions to the counts few. Its warps loop
// over tokens and request the next row as soon as the search has no more use for the registers.
#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "router/paths.h"
#include "router/select.cuh"
#include "router/tally.cuh"
#include "router/tile_scores.cuh"
#include "router/tuned.h"

namespace turnout::router {
namespace {

constexpr int kMinWorkers = 8;
constexpr int kMaxWorkers = 16;

template <typename Tile>
struct alignas(16) BlockMemory {
  float bias[Tile::kColumns];
  int counts[Tile::kColumns];

  // One for each team follows.
  __device__ Desk<Tile>* desks() { return reinterpret_cast<Desk<Tile>*>(this + 1); }
};

template <typename Tile>
__device__ __forceinline__ void write_choice(const Desk<Tile>& desk, const Route& route, int64_t token,
                                             bool live, bool real, const Scores& of_row, const Tally& tally) {
  const Lanes team(Tile::kLanes);
  Choice choice;
  if (real && team.lane < route.k) {
    choice.id = desk.chosen[team.lane];
    const bool keys_are_logits = !route.keys_are_scores && !route.bias;
    choice.logit = keys_are_logits ? desk.keys[choice.id] : route.logits.load_float(token, choice.id);
  }
  const auto each_slot = [&](auto&& f) {
    if (team.lane < route.k) f(team.lane, choice);
  };
  write_slots(team, route, token, live, of_row, each_slot, tally);
  if (route.bitmap != nullptr && live) write_bitmap(team, route, token, desk.chosen, real ? route.k : 0);
}

// The tokens of one team. Those of a warp's teams are neighbours, and run out together.
template <typename Tile>
class Tokens {
 public:
  __device__ Tokens(const Route& route, const Shares& shares, const Post& post)
      : base_(post.sequence * route.sequence_length),
        length_(route.sequence_length),
        step_(shares.blocks_per_sequence * post.workers * Tile::kTokensPerWarp),
        first_((post.warp * shares.blocks_per_sequence + post.part) * Tile::kTokensPerWarp) {}

  __device__ bool any() const { return first_ < length_; }
  __device__ bool live() const { return index() < length_; }
  __device__ int64_t token() const { return base_ + min(index(), length_ - 1); }
  __device__ void advance() { first_ += step_; }

 private:
  __device__ uint32_t index() const { return first_ + threadIdx.x % kWarpSize / Tile::kLanes; }

  uint32_t base_;  // there are fewer than 2^31 tokens
  uint32_t length_;
  uint32_t step_;
  uint32_t first_;
};

// Adds up the teams' sums, which are in their desks' keys, in a fixed order.
template <typename Tile>
__device__ __forceinline__ void write_sums(const Desk<Tile>* desks, const Route& route, const Post& post,
                                           float* sums) {
  float* row = sums + (post.part * route.sequences + post.sequence) * route.experts();
#pragma unroll 1
  for (int expert = threadIdx.x; expert < route.experts(); expert += blockDim.x) {
    float sum = 0.0F;
#pragma unroll 8
    for (int team = 0; team < post.workers * Tile::kTokensPerWarp; ++team) sum += desks[team].keys[expert];
    row[expert] = sum;
  }
}

__device__ __forceinline__ float bias_at(const Route& route, int column) {
  return route.bias && column < route.experts() ? route.bias.load_float(column) : kMinusInfinity;
}

// `first` is this thread's first entry, read ahead of the logits so that it does not queue behind them.
template <typename Tile>
__device__ __forceinline__ void stage_bias(const Route& route, float first, float* bias) {
  if (threadIdx.x < Tile::kColumns) bias[threadIdx.x] = first;
#pragma unroll 1
  for (int column = threadIdx.x + blockDim.x; column < Tile::kColumns; column += blockDim.x) {
    bias[column] = bias_at(route, column);
  }
  __syncthreads();
}

template <typename Tile, Path kPath>
__global__ void __launch_bounds__(kMaxWorkers* kWarpSize, 1)
    route_tuned(const __grid_constant__ Route any_route, const __grid_constant__ Shares shares,
                float* probability_sums) {
  extern __shared__ uint4 shared_memory[];
  auto& memory = *reinterpret_cast<BlockMemory<Tile>*>(shared_memory);
  Desk<Tile>& desk = memory.desks()[threadIdx.x / Tile::kLanes];
  const Route route = specialized<kPath>(any_route);
  const bool selects = kPath != Path::kProbabilitySums || route.k > 0;
  const Post post(shares);
  const uint32_t existing = existing_values<Tile>(route.experts());
  Tokens<Tile> tokens(route, shares, post);
  const Tally tally(route, shares, post, memory.counts);
  Tile row;
  Tile sums{};

  ptx::await_previous_kernel();
  const float first_bias = bias_at(route, threadIdx.x);
  if (tokens.any()) row.request(route.logits, tokens.token());
  if (route.bias) stage_bias<Tile>(route, first_bias, memory.bias);

  while (tokens.any()) {
    const int64_t token = tokens.token();
    const bool live = tokens.live();
    const bool real = live && is_real(route.mask, token);
    tokens.advance();
    if (live) clear_dense_rows(Lanes(Tile::kLanes), route, token);
    row.receive(route.logits, token, desk.keys);
    const Scores of_row = make_keys(row, route, memory.bias);
    row.store(desk.keys);

    uint32_t allowed = real ? existing : 0;
    uint32_t kept_groups = 0;
    if (route.groups.count > 0) {
      __syncwarp();
      kept_groups = best_groups<Tile::kLanes>(route.groups, desk.keys);
      allowed &= values_in_groups<Tile>(route.groups, kept_groups);
    }
    const uint32_t found = selects ? find_candidates(row, allowed, route.k) : 0;
    if constexpr (kPath == Path::kProbabilities) store_probabilities(row, route, token, live);
    if constexpr (kPath == Path::kProbabilitySums) add_probabilities(row, route.weighting.curve, real, sums);

    if (tokens.any()) row.request(route.logits, tokens.token());
    if (selects) {
      choose_among(desk, found, route, kept_groups);
      write_choice(desk, route, token, live, real, of_row, tally);
    }
    __syncwarp();
  }

  if (kPath == Path::kProbabilitySums) sums.store(desk.keys);
  tally.close();
  if constexpr (kPath == Path::kProbabilitySums) write_sums(memory.desks(), route, post, probability_sums);
}

template <typename Tile>
auto kernel_for(Path path) {
  // No common router needs a whole warp for a token.
  if constexpr (Tile::kLanes < kWarpSize) {
    if (path == Path::kSoftmaxOfChosen) return route_tuned<Tile, Path::kSoftmaxOfChosen>;
    if (path == Path::kBiasedSigmoid) return route_tuned<Tile, Path::kBiasedSigmoid>;
  }
  if (path == Path::kProbabilities) return route_tuned<Tile, Path::kProbabilities>;
  if (path == Path::kProbabilitySums) return route_tuned<Tile, Path::kProbabilitySums>;
  return route_tuned<Tile, Path::kAnyWeights>;
}

template <typename Tile>
int launch(void* stream, const Route& route, int max_blocks, float* sums) {
  const Shares shares = share_out(stream, route, kMinWorkers * Tile::kTokensPerWarp, max_blocks);
  const int64_t turns =
      ceil_div<int64_t>(route.sequence_length, shares.blocks_per_sequence * Tile::kTokensPerWarp);
  const auto kernel = kernel_for<Tile>(sums != nullptr ? Path::kProbabilitySums : path_of(route));
  const auto workers = static_cast<int>(clamp<int64_t>(turns, 1, kMaxWorkers));
  cuda::launch(
      kernel,
      {.blocks = route.sequences * shares.blocks_per_sequence,
       .threads = workers * kWarpSize,
       .shared_bytes = sizeof(BlockMemory<Tile>) + workers * Tile::kTokensPerWarp * sizeof(Desk<Tile>)},
      stream, route, shares, sums);
  return shares.blocks_per_sequence;
}

// Takes the first tile that has enough lanes and columns.
template <typename Tile, typename... Others>
int launch_first_fit(void* stream, const Route& route, int max_blocks, float* sums) {
  if constexpr (sizeof...(Others) > 0) {
    if (max_of(route.k, route.groups.count) > Tile::kLanes || route.experts() > Tile::kColumns) {
      return launch_first_fit<Others...>(stream, route, max_blocks, sums);
    }
  }
  return launch<Tile>(stream, route, max_blocks, sums);
}

constexpr auto kLaunch =
    launch_first_fit<Tile<8, 2>, Tile<8, 4>, Tile<8, 8>, Tile<32, 2>, Tile<16, 8>, Tile<32, 8>>;

}  // namespace

void run_tuned(void* stream, const Route& route) { kLaunch(stream, route, cuda::usable_sms(), nullptr); }

int64_t sum_probabilities_tuned(void* stream, const Route& route, float* sums) {
  // Not usable_sms: the blocks set the order of the sum, and a limit must not change its bits.
  return kLaunch(stream, route, min_of(cuda::current_device().sm_count, kMaxSummingBlocks), sums);
}

}  // namespace turnout::router
