#include "quant/block_copies.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/parallel.h"

namespace turnout::quant {
namespace {

using Column = std::array<BFloat16, kTileSide>;

// Row `place` of a tile whose columns start at `first`.
void load_row(const QuantizeColumns& job, int32_t row, int first, int place, std::vector<Column>& columns) {
  const Matrix& x = job.x;
  if (x.dtype == DType::kBFloat16) {
    const int32_t source = job.source_row(row);
    for (int i = 0; i < std::ssize(columns); ++i) columns[i][place] = *x.at<BFloat16>(source, first + i);
    return;
  }
  const float scale = *scale_behind(x, row, first / kTileSide);
  dispatch_fp8(x.dtype, [&]<typename Fp8>() {
    for (int i = 0; i < std::ssize(columns); ++i)
      columns[i][place] = from_float<BFloat16>(decode_fp8<Fp8>(*code_at(x, row, first + i)) * scale);
  });
}

void quantize_tile(const QuantizeColumns& job, int64_t band_index, int first) {
  const Band band = job.bands[band_index];
  if (band.rows == 0) return;
  std::vector<Column> columns(min_of<int64_t>(job.x.cols - first, kTileSide));
  for (int i = 0; i < band.rows; ++i) load_row(job, band.first_row + i, first, i, columns);
  const auto runs_of = [&](int i) { return bit_cast<std::array<Pairs, kRunsPerTile>>(columns[i]); };
  std::array<uint32_t, kTileSide> amaxes{};
  for (int i = 0; i < std::ssize(columns); ++i) {
    for (const Pairs& run : runs_of(i)) amaxes[i] = max_of(amaxes[i], amax_of(run));
  }
  const uint32_t tile_amax = std::ranges::max(amaxes);
  for (int i = 0; i < std::ssize(columns); ++i) {
    const PowerScale scale = fp8_power_scale(shared_amax(amaxes[i], tile_amax), job.codes.dtype);
    job.scales[band_index * job.x.cols + first + i] = scale.stored;
    auto* codes = job.codes.at<uint8_t>(first + i, band_index * kTileSide);
    for (const Pairs& run : runs_of(i)) {
      store_aligned(codes, encode_pairs(run, scale.multiplier, job.codes.dtype));
      codes += kRunLength;
    }
  }
}

}  // namespace

void quantize_columns_on_cpu(const QuantizeColumns& job) {
  const int64_t tiles = ceil_div<int64_t>(job.x.cols, kTileSide);
  parallel_for(job.band_count * tiles, 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      quantize_tile(job, i / tiles, static_cast<int>(i % tiles) * kTileSide);
  });
}

}  // namespace turnout::quant
