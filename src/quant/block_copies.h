// The copies of rows that the fused FP8 layer multiplies: row-wise ones for fprop and dgrad, and column-wise
// ones for wgrad. Widths are multiples of a run.
#pragma once

#include <cstdint>

#include "quant/blocks.h"

namespace turnout::quant {

// For core/each.h. Each row of x is quantized once, and stored wherever it is wanted.
struct QuantizeRows {
  BlockItems items;
  Matrix x;  // bfloat16
  bool aligned;
  const int32_t* positions;  // optional [rows of x, copies]: rows of `codes`, or -1
  int32_t copies;
  Matrix codes;
  Matrix scales;  // [rows of codes, blocks]

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    items.with_share(item, [&](const BlockShare& share) {
      Pairs runs[kRunsPerThread] = {};
      uint32_t amax = 0;
      for (int i = 0; i < kRunsPerThread && share.has(i); ++i) {
        runs[i] = load_pairs<Pairs>(x, aligned, share.row, share.column(i));
        amax = max_of(amax, amax_of(runs[i]));
      }
      const PowerScale scale = fp8_power_scale(team_amaxes(amax), codes.dtype);
      for (int i = 0; i < kRunsPerThread && share.has(i); ++i)
        store(share, i, encode_pairs(runs[i], scale.multiplier, codes.dtype), scale.stored);
    });
  }

 private:
  TURNOUT_HOST_DEVICE void store(const BlockShare& share, int index, const Words<16>& run,
                                 float scale) const {
    constexpr int kInFlight = 4;
    for (int first = 0; first < copies; first += kInFlight) {
      int32_t rows[kInFlight];
      TURNOUT_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        rows[i] = first + i < copies ? share.row : -1;
        if (positions != nullptr && rows[i] >= 0) rows[i] = positions[share.row * copies + first + i];
      }
      TURNOUT_UNROLL
      for (const int32_t row : rows) {
        if (row < 0) continue;
        store_aligned(code_at(codes, row, share.column(index)), run);
        if (share.run(index) == 0) *scales.at<float>(row, share.block) = scale;
      }
    }
  }
};

// Up to 128 sorted rows of one group, or none.
struct alignas(8) Band {
  int32_t first_row;
  int32_t rows;
};

// Each column of each band becomes a block, with zeros after the band's rows.
struct QuantizeColumns {
  Matrix x;              // bfloat16, or codes of the result's type with their scales behind them
  const int32_t* order;  // optional, for bfloat16: sorted row r is row order[r] / k of x
  int32_t k;
  const Band* bands;
  int32_t band_count;
  Matrix codes;   // [columns, 128 * bands]
  float* scales;  // [bands, columns]

  TURNOUT_HOST_DEVICE int32_t source_row(int32_t row) const {
    return order != nullptr ? static_cast<int32_t>(static_cast<uint32_t>(order[row]) / k) : row;
  }
};

// The amax by which a column of a tile is scaled. A wgrad is a quarter faster where 128 columns have one
// scale, so a column takes its tile's unless it is more than 2^8 times smaller. That changes only the codes
// of values below 2^-6 of the column's largest, and those by less than 2^-10 of it.
TURNOUT_HOST_DEVICE uint32_t shared_amax(uint32_t column, uint32_t tile) {
  return tile < kInfiniteAmax && (column == 0 || column + (8 << 7) >= tile) ? tile : column;
}

void quantize_columns_on_cpu(const QuantizeColumns& job);
void quantize_columns_on_gpu(void* stream, const QuantizeColumns& job);

inline void run(const Queue& queue, const QuantizeColumns& job) {
  queue.run([&] { quantize_columns_on_cpu(job); }, [&] { quantize_columns_on_gpu(queue.stream, job); });
}

}  // namespace turnout::quant
