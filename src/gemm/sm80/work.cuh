// A product's tiles, and how they are dealt to the blocks.
#pragma once

#include <cstdint>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/block.cuh"
#include "gemm/device/scheduler.cuh"
#include "gemm/sm80/schedule.h"
#include "gemm/sm80/terms.h"
#include "gemm/sm80/tiling.h"

namespace turnout::gemm::sm80 {

// A part of the sum.
struct Depth {
  int32_t begin;
  int32_t count;
};

__device__ __forceinline__ Depth whole_depth(const Term& by_line) {
  return {0, static_cast<int32_t>(by_line.left.runs.first.cols)};
}

struct Tile {
  int32_t group;
  int32_t first_row;
  int32_t rows;        // none after a block's last tile
  int32_t first_line;  // of the right operand
  Depth depth;         // of the first term
};

using turnout::uniform;
__device__ __forceinline__ Tile uniform(const Tile& tile) {
  return {uniform(tile.group),
          uniform(tile.first_row),
          uniform(tile.rows),
          uniform(tile.first_line),
          {uniform(tile.depth.begin), uniform(tile.depth.count)}};
}

struct Params {
  Problem product;
  Terms terms;
  Divisor slots_per_token;
  uint32_t gather_masks[2];  // all ones if a, or b, is gathered
  int32_t line_step;         // from one column of tiles to the next
  int32_t tile_cols;
};

// What a block multiplies at one go.
struct Job {
  const Params& params;
  const Term& term;
  Tile tile;
  Depth depth;

  __device__ __forceinline__ Job(const Params& params, const Tile& shared_tile, int index = 0)
      : params(params),
        term(params.terms.all[index]),
        tile(uniform(shared_tile)),
        depth(index == 0 ? tile.depth : whole_depth(term)) {}

  __device__ __forceinline__ uint32_t slot(uint32_t row) const { return params.product.slots.order[row]; }
  __device__ __forceinline__ uint32_t token_of(uint32_t slot) const {
    return params.slots_per_token.divide(slot);
  }
};

template <typename Shape>
struct TileMemory {
  alignas(128) char stages[Shape::kStages][Shape::kStageBytes];
  float values[2][kTileThreads];  // one for each row or column: scales, biases and routing weights
  Tile tiles[3];                  // the last, the current and the next take turns here

  WalkState walk[kWarpSize];
};
static_assert(sizeof(TileMemory<WideTile>) <= 99 << 10 && sizeof(TileMemory<NarrowTile>) <= 99 << 10 &&
                  sizeof(TileMemory<ScaledTile>) <= 99 << 10,
              "sm_86, sm_89 and sm_120 give a block 99 KiB");

template <typename Shape>
__device__ __forceinline__ TileMemory<Shape>& tile_memory() {
  extern __shared__ __align__(128) uint4 block_memory[];
  return *reinterpret_cast<TileMemory<Shape>*>(block_memory);
}

// Unlike __syncthreads(), warps may reach it in different loops.
__device__ __forceinline__ void sync_block() { ptx::bar_sync<1, kTileThreads>(); }

// For a GroupWalk. A wgrad has tiles for empty groups too, unless it accumulates.
template <typename Shape>
struct TileGrid {
  const Params& params;

  __device__ __forceinline__ bool is_wgrad() const { return params.product.kind == Kind::kWgrad; }

  __device__ __forceinline__ GroupSpan span_at(int index) const {
    const GroupTable& groups = params.product.groups;
    return index < groups.count ? groups.spans[index] : GroupSpan{-1, 0, 0};
  }

  __device__ __forceinline__ bool ends_with(int index, int rows) const {
    return is_wgrad() ? index + 1 >= params.product.groups.count : rows == 0;
  }

  __device__ __forceinline__ int height(const GroupSpan& span) const {
    if (!is_wgrad()) return span.rows;
    const bool skipped = span.group < 0 || (span.rows == 0 && params.product.epilogue.accumulate);
    return skipped ? 0 : static_cast<int>(params.product.out.matrix().rows);
  }

  __device__ __forceinline__ int tile_rows(const GroupSpan& span) const {
    return static_cast<int>(ceil_div<uint32_t>(height(span), Shape::kRows));
  }
  __device__ __forceinline__ int count_items(const GroupSpan& span) const {
    return tile_rows(span) * params.tile_cols;
  }

  __device__ __forceinline__ Tile tile_of(const GroupItem& item) const {
    const GroupSpan& span = item.span;
    const TilePosition place = tile_at(item.index, tile_rows(span), params.tile_cols);
    const int row = place.row * Shape::kRows;
    Tile tile{span.group, row, min(height(span) - row, Shape::kRows), place.col * params.line_step};
    if (is_wgrad()) {
      const int32_t* first_blocks = params.product.first_blocks;
      const bool padded = first_blocks != nullptr && span.rows > 0;
      tile.depth = {padded ? kScaleBlock * first_blocks[span.group] : span.begin, span.rows};
    } else {
      tile.first_row += span.begin;
      tile.depth = whole_depth(params.terms.all[0]);
    }
    return tile;
  }
};

// The same, but the compiler cannot tell. Otherwise it works out all that follows from them before the first
// tile, and keeps that in registers which the main loop needs.
__device__ __forceinline__ const Params& anew(const Params& params) {
  return (&params)[ptx::volatile_zero()];
}

// For one warp: turns what it has drawn into a tile.
template <typename Shape>
__device__ __forceinline__ void deal_tile(GroupWalk<TileGrid<Shape>> walk, TileCounter& counter, Tile& tile) {
  GroupItem item;
  Tile dealt{};
  if (counter.take(walk, item)) {
    dealt = walk.work().tile_of(item);
  } else {
    counter.retire();
  }
  tile_memory<Shape>().walk[lane_index()] = walk.state();
  if (lane_index() == 0) tile = dealt;
}

// A block starts with the tile of its own index. Its first warp deals each further one while the others
// store the tile two before, and then has the way to memory to itself. For each tile it calls:
//
//   start(params, tile)                           which starts the first copies, and returns their loader
//   multiply(params, tile, loader, accumulators)  which ends with a barrier
//   finish(product, tile, accumulators)           which follows the next tile's start()
//
// The first two get the tile in shared memory, so that it takes no registers while they multiply.
template <typename Shape, typename Accumulators, typename Start, typename Multiply, typename Finish>
__device__ __forceinline__ void for_each_tile(const Params& params, Start&& start, Multiply&& multiply,
                                              Finish&& finish) {
  auto& tiles = tile_memory<Shape>().tiles;
  const auto deals = [] { return uniform(warp_index()) == 0; };
  if (deals()) {
    TileCounter counter(params.product.groups, gridDim.x, blockIdx.x);
    deal_tile(GroupWalk(TileGrid<Shape>{params}), counter, tiles[0]);
  }
  sync_block();
  Accumulators accumulators;
  for (int last = -1, current = 0;; last = current, current = current == 2 ? 0 : current + 1) {
    const Tile& tile = tiles[current];
    const bool exists = uniform(tile.rows) > 0;
    TileCounter counter(params.product.groups, gridDim.x, blockIdx.x);
    if (exists && deals()) counter.draw_next();  // ahead of the copies
    auto loader = start(anew(params), tile);
    if (exists && deals()) {
      deal_tile(GroupWalk(TileGrid<Shape>{anew(params)}, tile_memory<Shape>().walk[lane_index()]), counter,
                tiles[current == 2 ? 0 : current + 1]);
    }
    if (last >= 0) finish(anew(params).product, uniform(tiles[last]), accumulators);
    if (!exists) break;
    accumulators = {};
    multiply(anew(params), tile, loader, accumulators);
  }
}

// The groups that have a result, and the likely rows of each.
struct Results {
  int64_t count;
  int64_t rows;
};

inline Results results_of(const Problem& product) {
  const GroupTable& groups = product.groups;
  if (product.kind == Kind::kWgrad) return {groups.count, product.out.matrix().rows};
  const int64_t occupied = clamp<int64_t>(groups.likely_rows(), 1, max_of(groups.count, 1));
  return {occupied, ceil_div(groups.likely_rows(), occupied)};
}

inline bool takes_narrow_tiles(const Problem& product) {
  const Results results = results_of(product);
  return takes_narrow_tiles(results.count, results.rows, product.product_width(), cuda::usable_sms());
}

template <typename Shape>
void launch_tiles(void (*kernel)(Params), void* stream, const Problem& product) {
  const GroupTable& groups = product.groups;
  const int64_t tile_cols = ceil_div<int64_t>(product.product_width(), Shape::kCols);
  const int64_t most_tile_rows =
      product.kind == Kind::kWgrad ? groups.count * ceil_div<int64_t>(product.out.matrix().rows, Shape::kRows)
                                   : groups.rows / Shape::kRows + min_of(groups.count, groups.rows);
  cuda::launch(kernel,
               {.blocks = clamp<int64_t>(most_tile_rows * tile_cols, 1, cuda::usable_sms()),
                .threads = kTileThreads,
                .shared_bytes = sizeof(TileMemory<Shape>)},
               stream,
               {product,
                terms_of(product, Shape::kHalfCols),
                Divisor(max_of(product.slots.k, 1)),
                {product.a.gathered ? ~0U : 0U, product.b.gathered ? ~0U : 0U},
                pairs_halves(product) ? Shape::kHalfCols : Shape::kCols,
                static_cast<int32_t>(tile_cols)});
}

}  // namespace turnout::gemm::sm80
