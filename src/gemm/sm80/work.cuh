// How the tiles of a product are dealt to the teams: in turn, those of the largest groups first.
#pragma once

#include <cstdint>

#include "gemm/sm80/schedule.h"
#include "gemm/sm80/tile.cuh"

namespace turnout::gemm::sm80 {

struct RowTile {
  int32_t group;
  Lines rows;
  int64_t first_col;  // among the output columns
};

// The tiles of a product with one output row for each row of a group.
class RowWork {
 public:
  RowWork(const GroupTable& groups, int64_t width, int tile_width)
      : groups_(groups),
        tile_width_(tile_width),
        tile_cols_(static_cast<int32_t>(ceil_div<int64_t>(width, tile_width))) {}

  cuda::LaunchShape launch_shape() const {
    const int64_t most_tile_rows = groups_.rows / kTileSide + min_of(groups_.count, groups_.rows);
    return TileTeam::launch_shape(most_tile_rows * tile_cols_);
  }

  // Calls compute(RowTile) for this team's tiles.
  template <typename Compute>
  __device__ __forceinline__ void for_each_tile(Compute&& compute) const {
    const auto tiles_of = [&](GroupSpan span) {
      return int64_t{ceil_div(span.rows, kTileSide)} * tile_cols_;
    };
    WorkCursor cursor(groups_.spans, groups_.summary->occupied);
    for (int64_t item = TileTeam::index(); cursor.seek(item, tiles_of); item += TileTeam::count()) {
      const GroupSpan span = cursor.span();
      const auto [row, col] =
          tile_at(cursor.place(item, tiles_of(span)), ceil_div(span.rows, kTileSide), tile_cols_);
      const Lines rows{span.begin + row * kTileSide, span.rows - row * kTileSide};
      compute(RowTile{span.group, rows, int64_t{col} * tile_width_});
    }
  }

  // A warp takes a row at a time.
  __device__ __forceinline__ void zero_other_rows(const Matrix& out) const {
    const GroupSummary summary = *groups_.summary;
    for (int64_t i = TileTeam::index() * TileTeam::kWarps + TileTeam::warp();
         i < summary.other_rows(out.rows); i += TileTeam::count() * TileTeam::kWarps) {
#pragma unroll 1
      for (int64_t col = TileTeam::lane() * kOctet; col < out.cols; col += kWarpSize * kOctet) {
        store_floats(out, summary.other_row(i), col, octet_count(col, out.cols), {});
      }
    }
  }

 private:
  GroupTable groups_;
  int32_t tile_width_;
  int32_t tile_cols_;
};

struct GroupTile {
  GroupSpan span;
  Lines rows;
  Lines cols;
};

// The tiles of a product with one matrix for each group. One that accumulates leaves out the empty groups.
class GroupWork {
 public:
  GroupWork(const GroupTable& groups, const Matrix& out, bool accumulate)
      : groups_(groups),
        rows_(static_cast<int32_t>(out.rows)),
        cols_(static_cast<int32_t>(out.cols)),
        accumulate_(accumulate) {}

  cuda::LaunchShape launch_shape() const { return TileTeam::launch_shape(groups_.count * tiles_per_group()); }

  // Calls compute(GroupTile) for this team's tiles.
  template <typename Compute>
  __device__ __forceinline__ void for_each_tile(Compute&& compute) const {
    const int32_t groups = accumulate_ ? groups_.summary->occupied : groups_.count;
    const int64_t tiles = tiles_per_group();
    for (int64_t item = TileTeam::index(); item < groups * tiles; item += TileTeam::count()) {
      const auto [row, col] = tile_at(item % tiles, ceil_div(rows_, kTileSide), ceil_div(cols_, kTileSide));
      compute(GroupTile{groups_.spans[item / tiles],
                        {row * kTileSide, rows_ - row * kTileSide},
                        {col * kTileSide, cols_ - col * kTileSide}});
    }
  }

 private:
  TURNOUT_HOST_DEVICE int64_t tiles_per_group() const {
    return int64_t{ceil_div(rows_, kTileSide)} * ceil_div(cols_, kTileSide);
  }

  GroupTable groups_;
  int32_t rows_;
  int32_t cols_;
  bool accumulate_;
};

}  // namespace turnout::gemm::sm80
