// Routing one token: its keys, the choice among them, and everything that is written about the choice.
#pragma once

#include <cstdint>

#include "core/queue.h"
#include "router/quads.h"
#include "router/scores.h"
#include "router/team.h"

namespace turnout::router {

struct Groups {
  int count = 0;  // none: any expert can be chosen
  int size = 0;
  int kept = 0;
  int top = 0;  // keys that add up to a group's score
  uint32_t reciprocal = 0;

  Groups() = default;
  Groups(int experts, int groups, int kept_groups, int top_keys)
      : count(groups),
        size(experts / groups),
        kept(kept_groups),
        top(top_keys),
        reciprocal(kOne / size + 1) {}

  // expert / size, which the multiplication gives exactly up to kMaxExperts.
  TURNOUT_HOST_DEVICE int of(int expert) const {
    return static_cast<int>((uint64_t{reciprocal} * static_cast<uint32_t>(2 * expert)) >> 32);
  }

 private:
  static constexpr uint32_t kOne = 1U << 31;
};

TURNOUT_HOST_DEVICE bool is_real(const Matrix& mask, int64_t token) {
  return !mask || *mask.at<uint8_t>(token) != 0;
}

// The tokens are `sequences` runs of `sequence_length`, each with a row of counts. Every output is optional.
struct Route {
  Rows logits;
  int k = 0;
  Weighting weighting;
  bool keys_are_scores = false;  // or else logits; the bias is added to either
  Matrix bias;
  Groups groups;
  Matrix mask;
  Matrix given_ids;
  int64_t sequences = 1;
  int64_t sequence_length = 0;

  int32_t* ids = nullptr;
  float* weights = nullptr;
  float* chosen_logits = nullptr;
  int32_t* counts = nullptr;
  void* dense_weights = nullptr;  // of the logits' type
  uint8_t* map = nullptr;
  uint8_t* bitmap = nullptr;
  Rows probabilities;

  TURNOUT_HOST_DEVICE int experts() const { return logits.width(); }
  TURNOUT_HOST_DEVICE bool needs_weights() const { return weights != nullptr || dense_weights != nullptr; }

  // Whether keys, weights or probabilities are shares of the whole row.
  TURNOUT_HOST_DEVICE bool needs_row_total() const {
    return weighting.divisor == Divisor::kAll || (keys_are_scores && weighting.curve == Curve::kExp);
  }
};

void run_on_cpu(const Route& route);
void run_on_gpu(void* stream, const Route& route);

inline void run(const Queue& queue, const Route& route) {
  queue.run([&] { run_on_cpu(route); }, [&] { run_on_gpu(queue.stream, route); });
}

template <typename Team>
TURNOUT_HOST_DEVICE Scores scores_of_row(const Team& team, Curve curve, const Rows& logits, int64_t token) {
  return normalized_scores(team, curve, [&](auto&& f) {
    each_value(team, logits, token, [&](int /*expert*/, float x) { f(x); });
  });
}

struct Choice {
  int id = -1;  // a dropped slot
  float logit = 0.0F;
};

// The scores whose shares are the weights. `each_slot(f)` calls f(slot, choice) on this lane's slots.
template <typename Team, typename EachSlot>
TURNOUT_HOST_DEVICE Scores scores_of_slots(const Team& team, const Weighting& weighting, const Scores& of_row,
                                           const EachSlot& each_slot) {
  if (weighting.divisor != Divisor::kChosen) return of_row;
  return normalized_scores(team, weighting.curve, [&](auto&& f) {
    each_slot([&](int /*slot*/, const Choice& choice) {
      if (choice.id >= 0) f(choice.logit);
    });
  });
}

// Comes before write_slots, with a `sync` between them.
template <typename Team>
TURNOUT_HOST_DEVICE void clear_dense_rows(const Team& team, const Route& route, int64_t token) {
  if (route.dense_weights != nullptr) clear_row(team, route.dense_weights, route.logits.row_bytes(), token);
  if (route.map != nullptr) clear_row(team, route.map, route.experts(), token);
}

// `tally(id)` counts a slot.
template <typename Team, typename EachSlot, typename Tally>
TURNOUT_HOST_DEVICE void write_slots(const Team& team, const Route& route, int64_t token, bool live,
                                     const Scores& of_row, const EachSlot& each_slot, const Tally& tally) {
  const bool weighs = route.needs_weights();
  const Scores scores = weighs ? scores_of_slots(team, route.weighting, of_row, each_slot) : of_row;
  if (!live) return;
  each_slot([&](int slot, const Choice& choice) {
    const float weight = weighs && choice.id >= 0 ? route.weighting.scale * scores.share(choice.logit) : 0.0F;
    const int64_t at = token * route.k + slot;
    if (route.ids != nullptr) route.ids[at] = choice.id;
    if (route.weights != nullptr) route.weights[at] = weight;
    if (route.chosen_logits != nullptr) route.chosen_logits[at] = choice.logit;
    if (choice.id < 0) return;
    if (route.counts != nullptr) tally(choice.id);
    const int64_t cell = token * route.experts() + choice.id;
    if (route.dense_weights != nullptr) store_one(route.dense_weights, route.logits.dtype, cell, weight);
    if (route.map != nullptr) route.map[cell] = 1;
  });
}

template <typename Team>
TURNOUT_HOST_DEVICE void write_bitmap(const Team& team, const Route& route, int64_t token, const int* chosen,
                                      int count) {
  const int bytes = ceil_div(route.experts(), 8);
  TURNOUT_ROLLED
  for (int byte = team.lane; byte < bytes; byte += team.width) {
    int bits = 0;
    TURNOUT_ROLLED
    for (int slot = 0; slot < count; ++slot) bits |= chosen[slot] >> 3 == byte ? 1 << (chosen[slot] & 7) : 0;
    route.bitmap[token * bytes + byte] = static_cast<uint8_t>(bits);
  }
}

// A team's own memory, for route_token.
struct TokenScratch {
  uint32_t* keys;
  uint32_t* group_keys;
  int* chosen;

  TURNOUT_HOST_DEVICE static int words(const Route& route) {
    return route.given_ids ? 0 : route.experts() + route.groups.count + route.k;
  }
  TURNOUT_HOST_DEVICE TokenScratch(const Route& route, uint32_t* memory)
      : keys(memory),
        group_keys(keys + route.experts()),
        chosen(reinterpret_cast<int*>(group_keys + route.groups.count)) {}
};

// A NaN counts as minus infinity.
TURNOUT_HOST_DEVICE float group_score(const Groups& groups, const uint32_t* key_bits) {
  const auto key = [&](int index) { return running_max(kMinusInfinity, bit_cast<float>(key_bits[index])); };
  float sum = 0.0F;
  pick_best(
      Solo{}, groups.size, groups.top, [&](int index) { return ordered(key(index)); },
      [&](int /*place*/, int index) { sum += key(index); });
  return sum;
}

// From the bits of the keys in `scratch.keys` to their order, with the groups that lose excluded.
template <typename Team>
TURNOUT_HOST_DEVICE void keep_best_groups(const Team& team, const Groups& groups,
                                          const TokenScratch& scratch) {
  TURNOUT_ROLLED
  for (int group = team.lane; group < groups.count; group += team.width) {
    scratch.group_keys[group] = ordered(group_score(groups, scratch.keys + int64_t{group} * groups.size));
  }
  team.sync();
  const auto key_at = [&](int group) { return scratch.group_keys[group]; };
  const Rank last = pick_best(team, groups.count, groups.kept, key_at, [](int /*place*/, int /*group*/) {});
  TURNOUT_ROLLED
  for (int expert = team.lane; expert < groups.count * groups.size; expert += team.width) {
    const int group = groups.of(expert);
    uint32_t& key = scratch.keys[expert];
    key = rank_of(key_at(group), group) >= last ? ordered(bit_cast<float>(key)) : kExcluded;
  }
  team.sync();
}

template <typename Team>
TURNOUT_HOST_DEVICE void choose(const Team& team, const Route& route, int64_t token, const Scores& of_row,
                                const TokenScratch& scratch) {
  const bool grouped = route.groups.count > 0;
  each_value(team, route.logits, token, [&](int expert, float x) {
    float key = route.keys_are_scores ? of_row.share(x) : x;
    if (route.bias) key += route.bias.load_float(expert);
    scratch.keys[expert] = grouped ? bit_cast<uint32_t>(key) : ordered(key);
  });
  team.sync();
  if (grouped) keep_best_groups(team, route.groups, scratch);
  pick_best(
      team, route.experts(), route.k, [&](int expert) { return scratch.keys[expert]; },
      [&](int slot, int expert) {
        if (team.lane == 0) scratch.chosen[slot] = expert;
      });
  team.sync();
}

// For any E, k and groups. The team is a whole warp or a CPU thread, so it may branch on its token.
template <typename Team, typename Tally>
TURNOUT_HOST_DEVICE void route_token(const Team& team, const Route& route, int64_t token,
                                     const TokenScratch& scratch, const Tally& tally) {
  const bool real = is_real(route.mask, token);
  clear_dense_rows(team, route, token);
  const Curve curve = route.weighting.curve;
  const Scores of_row =
      route.needs_row_total() ? scores_of_row(team, curve, route.logits, token) : Scores{curve};
  if (route.probabilities) {
    map_row(team, route.logits, route.probabilities, token, [&](float x) { return of_row.share(x); });
  }
  if (real && !route.given_ids) choose(team, route, token, of_row, scratch);

  const auto each_slot = [&](auto&& f) {
    TURNOUT_ROLLED
    for (int slot = team.lane; slot < route.k; slot += team.width) {
      int64_t id = -1;
      if (real) id = route.given_ids ? route.given_ids.load_index(token, slot) : scratch.chosen[slot];
      const bool kept = id >= 0 && id < route.experts();
      f(slot, kept ? Choice{static_cast<int>(id), route.logits.load_float(token, id)} : Choice{});
    }
  };
  write_slots(team, route, token, true, of_row, each_slot, tally);
  if (route.bitmap != nullptr) write_bitmap(team, route, token, scratch.chosen, real ? route.k : 0);
  team.sync();
}

}  // namespace turnout::router
