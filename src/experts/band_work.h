// The small steps that go through the groups' bands, for core/each.h.
#pragma once

#include "gemm/fallback/quantizing.h"
#include "gemm/fallback/steps.h"
#include "quant/block_copies.h"

namespace turnout::experts {

// Bands follow the order of the spans. An item is a span.
struct TabulateBands {
  gemm::GroupTable groups;
  int32_t count;
  quant::Band* bands;
  int32_t* first_bands;  // [groups]

  TURNOUT_HOST_DEVICE void operator()(int64_t index) const {
    const gemm::GroupSpan span = groups.spans[index];
    int band = 0;
    gemm::for_each_span(groups, [&](int place, const gemm::GroupSpan& other) {
      band += place < index ? quant::pieces(other.rows, quant::kTileSide) : 0;
    });
    first_bands[span.group] = band;
    for (int row = 0; row < span.rows; row += quant::kTileSide)
      bands[band++] = {span.begin + row, min_of(span.rows - row, int{quant::kTileSide})};
    while (index + 1 == groups.count && band < count) bands[band++] = {};
  }
};

// The epilogue of the down half's dgrad, which also sums each band's rows of dH before they are quantized. A
// warp takes one block of all the band's rows, which its teams take in turn. An item is a lane, and on the
// CPU the first does it all.
struct DifferentiateBands {
  const quant::Band* bands;
  int32_t width;  // of the activations
  gemm::DeferredEpilogue deferred;
  float* sums;  // [bands, columns of dH]

  TURNOUT_HOST_DEVICE int64_t items_per_band() const {
    return int64_t{quant::pieces(width, quant::kTileSide)} * kWarpSize;
  }

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    constexpr int kThreads = quant::kRunsPerTile / kRuns;
    constexpr int kTeams = kThreads == 1 ? 1 : kWarpSize / kThreads;
    const int64_t index = item / items_per_band();
    const auto block = static_cast<int>(item % items_per_band() / kWarpSize);
    const auto lane = static_cast<int>(item % kWarpSize);
    const int team = lane / kThreads;
    const quant::Band band = bands[index];
    if (team >= kTeams || band.rows == 0) return;

    quant::Run firsts[kRuns] = {};
    quant::Run seconds[kRuns] = {};
    for (int first = 0; first < band.rows; first += kTeams) {
      const bool exists = first + team < band.rows;
      gemm::RunPair grads[kRuns];
      deferred.differentiate({band.first_row + first + team, block, lane % kThreads, exists ? width : 0},
                             grads);
      for (int i = 0; i < kRuns && exists; ++i) {
        add(grads[i].first, firsts[i]);
        add(grads[i].second, seconds[i]);
      }
    }

    const gemm::QuantizingEpilogue finisher = deferred.finisher();
    const quant::BlockShare share{0, block, lane % kThreads, team == 0 ? width : 0};
    float* row = sums + index * finisher.grad_preactivation.cols;
    for (int i = 0; i < kRuns; ++i) {
      add_teams(firsts[i]);
      add_teams(seconds[i]);
      if (!share.has(i)) continue;
      const int column = finisher.first_column(share, i);
      quant::store_aligned(row + column, firsts[i]);
      if (finisher.activation.gated)
        quant::store_aligned(row + finisher.second_column(column, width), seconds[i]);
    }
  }

 private:
  static constexpr int kRuns = quant::kRunsPerThread;

  TURNOUT_HOST_DEVICE static void add(const quant::Pairs& run, quant::Run& total) {
    TURNOUT_UNROLL
    for (int64_t i = 0; i < quant::kRunLength / 2; ++i) {
      total.values[2 * i] += quant::low_of(run.words[i]);
      total.values[2 * i + 1] += quant::high_of(run.words[i]);
    }
  }

  TURNOUT_HOST_DEVICE static void add_teams(quant::Run& total) {
    TURNOUT_UNROLL
    for (float& value : total.values) value = quant::sum_over_teams(value);
  }
};

// An item is a column of one span.
struct SumGroups {
  gemm::GroupTable groups;
  const int32_t* first_bands;
  const float* sums;
  Matrix out;  // [groups, columns]

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const gemm::GroupSpan span = groups.spans[item / out.cols];
    const int64_t column = item % out.cols;
    const float* terms = sums + first_bands[span.group] * out.cols + column;
    float total = 0;
    for (int band = 0; band < quant::pieces(span.rows, quant::kTileSide); ++band)
      total += terms[band * out.cols];
    out.store_float(span.group, column, total);
  }
};

}  // namespace turnout::experts
