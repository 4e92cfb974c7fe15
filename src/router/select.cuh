// Exact top-k of a Tile of keys, for k up to the team's width, without k passes over the row:
//
//   1. Each lane offers two of its large keys. The k-th largest offer is a bound that at least k keys reach.
//   2. The keys that reach it are the candidates: about k + 2 of them. They are listed in shared memory.
//   3. A candidate's place is the number of candidates that outrank it.
//
// A row with more candidates than the list holds, as after many ties, takes the k passes after all.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "router/tile.cuh"

namespace turnout::router {

// One team's shared memory.
template <typename Tile>
struct alignas(16) Desk {
  static constexpr int kMaxCandidates = 4 * Tile::kLanes;
  float keys[Tile::kColumns];
  Rank candidates[kMaxCandidates];
  int chosen[Tile::kLanes];
};

// The two largest of some keys, where NaN counts as minus infinity.
struct TopTwo {
  float first = kMinusInfinity;
  float second = kMinusInfinity;

  __device__ __forceinline__ void add(float key) {
    second = fmaxf(second, at_most(first, key));
    first = fmaxf(first, key);
  }
};

// A bit for each group that is kept. Lane g scores group g.
template <int kLanes>
__device__ __forceinline__ uint32_t best_groups(const Groups& groups, const float* keys) {
  const int lane = threadIdx.x % kLanes;
  uint32_t mine = kExcluded;
  if (lane < groups.count) {
    const int quads = groups.size / kQuad;
    const Quad<float>* group = reinterpret_cast<const Quad<float>*>(keys) + lane * quads;
    TopTwo top;
    // Neighbours start at different quads, and so in different banks.
    int quad = quads >= 8 ? lane % 8 : 0;
#pragma unroll 4
    for (int step = 0; step < quads; ++step) {
      const Quad<float> values = group[quad];
#pragma unroll
      for (const float key : values.values) top.add(key);
      quad = quad + 1 == quads ? 0 : quad + 1;
    }
    mine = ordered(groups.top == 1 ? top.first : top.first + top.second);
  }
  int place = 0;
#pragma unroll
  for (int other = 0; other < kLanes; ++other) {
    place += __shfl_sync(kAllLanes, mine, other, kLanes) >= mine + (other < lane ? 0 : 1) ? 1 : 0;
  }
  return __ballot_sync(kAllLanes, place < groups.kept) >> (threadIdx.x % kWarpSize - lane);
}

// The bits of a lane's values that are experts.
template <typename Tile>
__device__ __forceinline__ uint32_t existing_values(int experts) {
  constexpr int kSweep = Tile::kLanes * kQuad;
  const int count = experts / kSweep * kQuad + clamp(experts % kSweep - Tile::column(0), 0, kQuad);
  return __funnelshift_lc(~0U, 0, count);
}

// The bits of a lane's values whose group is kept.
template <typename Tile>
__device__ __forceinline__ uint32_t values_in_groups(const Groups& groups, uint32_t kept_groups) {
  uint32_t values = 0;
#pragma unroll
  for (int quad = 0; quad < Tile::kQuads; ++quad) {
    const uint32_t group = groups.of(Tile::column(quad));
    if ((__funnelshift_r(kept_groups, 0, group) & 1) != 0) values |= 0xFU << kQuad * quad;
  }
  return values;
}

// One step of a bitonic network across lanes.
__device__ __forceinline__ float exchange(float mine, int distance, bool keep_larger) {
  const float other = __shfl_xor_sync(kAllLanes, mine, distance);
  return keep_larger ? fmaxf(mine, other) : fminf(mine, other);
}

// The k-th largest of the team's offers. The firsts are sorted downwards and the seconds upwards, so the
// larger of each pair are the top half, in bitonic order.
template <int kLanes>
__device__ __forceinline__ float kth_largest(TopTwo offers, int k) {
  const int lane = threadIdx.x % kLanes;
#pragma unroll
  for (int run = 2; run <= kLanes; run *= 2) {
#pragma unroll
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const bool keep_larger = ((lane & distance) == 0) == ((lane & run) == 0);
      offers.first = exchange(offers.first, distance, keep_larger);
      offers.second = exchange(offers.second, distance, !keep_larger);
    }
  }
  float top = fmaxf(offers.first, offers.second);
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    top = exchange(top, distance, (lane & distance) == 0);
  return __shfl_sync(kAllLanes, top, k - 1, kLanes);
}

// Steps 1 and 2. Bit 4q + i of `allowed` and of the result stands for keys.quads[q][i].
template <typename Tile>
__device__ __forceinline__ uint32_t find_candidates(const Tile& keys, uint32_t allowed, int k) {
  Quad<float> maxima{kMinusInfinity, kMinusInfinity, kMinusInfinity, kMinusInfinity};
#pragma unroll
  for (int quad = 0; quad < Tile::kQuads; ++quad) {
    if ((allowed >> kQuad * quad & 1) == 0) continue;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) maxima[i] = fmaxf(maxima[i], keys.quads[quad][i]);
  }
  TopTwo offers{fmaxf(maxima[0], maxima[1]), fminf(maxima[0], maxima[1])};
  offers.add(maxima[2]);
  offers.add(maxima[3]);
  // The sign of key - bound says which is larger. Subtracting from 0 makes that hold for -0 too, and the
  // GPU's NaN has no sign, so a NaN key is a candidate, to be ranked last.
  const float minus_bound = __fsub_rn(0.0F, kth_largest<Tile::kLanes>(offers, k));
  uint32_t below = 0;
#pragma unroll
  for (int bit = Tile::kQuads * kQuad - 1; bit >= 0; --bit) {
    below = __funnelshift_l(__float_as_uint(__fadd_rn(keys.quads[bit / kQuad][bit % kQuad], minus_bound)),
                            below, 1);
  }
  return allowed & ~below;
}

// The lanes find different numbers of candidates, so they list only where each is. Then each lane turns the
// same number of entries into ranks, and fills up with zeros to the end of the last round of
// place_candidates.
template <typename Tile>
__device__ __forceinline__ void list_candidates(Desk<Tile>& desk, uint32_t found, int end, int most) {
  auto* entry = reinterpret_cast<uint32_t*>(desk.candidates + end);
#pragma unroll 1
  while (found != 0) {
    const int bit = 31 - __clz(found);
    found ^= 1U << bit;
    *(entry -= 2) = bit + kWarpSize * Tile::lane();
  }
  const int count = __shfl_sync(kAllLanes, end, Tile::kLanes - 1, Tile::kLanes);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < most; first += 2 * Tile::kLanes) {
    Rank ranks[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int index = first + j * Tile::kLanes + Tile::lane();
      const uint32_t place = index < count ? *reinterpret_cast<uint32_t*>(desk.candidates + index) : 0;
      const int expert = (place & 28) * Tile::kLanes + place / kWarpSize * kQuad + (place & 3);
      const Rank rank = rank_of(ordered(desk.keys[expert]), expert);
      ranks[j] = index < count ? rank : 0;
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) desk.candidates[first + j * Tile::kLanes + Tile::lane()] = ranks[j];
  }
  __syncwarp();
}

// Step 3.
template <typename Tile>
__device__ __forceinline__ void place_candidates(Desk<Tile>& desk, int most, int k) {
#pragma unroll 1
  for (int first = 0; first < most; first += 2 * Tile::kLanes) {
    const Rank* own = desk.candidates + first + Tile::lane();
    const Rank mine[2] = {own[0], own[Tile::kLanes]};
    int minus_place[2] = {0, 0};
    const auto compare_four = [&](int other) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const auto pair = *reinterpret_cast<const ulonglong2*>(desk.candidates + other + i);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          minus_place[j] = ptx::decrement_if_less(minus_place[j], mine[j], pair.x);
          minus_place[j] = ptx::decrement_if_less(minus_place[j], mine[j], pair.y);
        }
      }
    };
    // About the usual number of candidates for k = 8, in one stretch without a branch.
    constexpr int kUsual = 12;
#pragma unroll
    for (int other = 0; other < kUsual; other += 4) compare_four(other);
#pragma unroll 1
    for (int other = kUsual; other < most; other += 4) compare_four(other);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (-minus_place[j] < k && mine[j] != 0) desk.chosen[-minus_place[j]] = index_of(mine[j]);
    }
  }
}

// Fills desk.chosen from desk.keys and what find_candidates found. A team that found nothing may get
// anything.
template <typename Tile>
__device__ __forceinline__ void choose_among(Desk<Tile>& desk, uint32_t found, const Route& route,
                                             uint32_t kept_groups) {
  const int end = sum_up_to_lane<Tile::kLanes>(__popc(found));
  const int most = __reduce_max_sync(kAllLanes, end);
  if (most <= Desk<Tile>::kMaxCandidates) [[likely]] {
    list_candidates(desk, found, end, most);
    place_candidates(desk, most, route.k);
  } else {
    __syncwarp();
    const auto key_at = [&](int expert) {
      const bool kept = route.groups.count == 0 || (kept_groups >> route.groups.of(expert) & 1) != 0;
      return kept ? ordered(desk.keys[expert]) : kExcluded;
    };
    const Lanes team(Tile::kLanes);
    pick_best(team, route.experts(), route.k, key_at, [&](int place, int expert) {
      if (team.lane == 0) desk.chosen[place] = expert;
    });
  }
  __syncwarp();
}

}  // namespace turnout::router
