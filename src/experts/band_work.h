// The small steps that go through the groups' bands, for core/each.h.
#pragma once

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

// An item is a run of columns in one band.
struct SumBands {
  const quant::Band* bands;
  Matrix codes;  // with their scales behind them
  float* sums;   // [bands, columns]

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    constexpr int kInFlight = 4;
    const int64_t runs = codes.cols / quant::kRunLength;
    const quant::Band band = bands[item / runs];
    const auto column = static_cast<int>(item % runs * quant::kRunLength);
    quant::Run total{};
    for (int first = 0; first < band.rows; first += kInFlight) {
      quant::Words<16> words[kInFlight] = {};
      float scales[kInFlight] = {};
      TURNOUT_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= band.rows) continue;
        const int row = band.first_row + first + i;
        words[i] = quant::load_aligned<quant::Words<16>>(quant::code_at(codes, row, column));
        scales[i] = *quant::scale_behind(codes, row, column / quant::kTileSide);
      }
      TURNOUT_UNROLL
      for (int i = 0; i < kInFlight; ++i) add(words[i], scales[i], total);
    }
    quant::store_aligned(sums + item * quant::kRunLength, total);
  }

 private:
  TURNOUT_HOST_DEVICE void add(const quant::Words<16>& words, float scale, quant::Run& total) const {
    quant::Run run;
    quant::dispatch_fp8(codes.dtype, [&]<typename Fp8>() {
      quant::decode_codes<quant::Family::kFp8, Fp8>(words, run.values);
    });
    TURNOUT_UNROLL
    for (int i = 0; i < quant::kRunLength; ++i) total.values[i] += run.values[i] * scale;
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
