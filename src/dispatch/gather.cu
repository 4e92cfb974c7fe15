// out[r] = weight * x[token of r].
//
// A row of x is read once for each of its copies, at times far apart. So the columns are cut into slabs
// narrow enough for all of x's part to stay in L2, and the grid finishes one slab before it starts the next.
// A warp moves a tile of kTileSegments segments: one slab of a few neighbouring rows.
//
// Blocks are short-lived, since persistent ones drift apart and lose both L2 and DRAM locality. They share
// out the rows of the range on the device, so that a short range leaves few of them idle.
#include <algorithm>

#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/warp.h"
#include "dispatch/pieces.cuh"
#include "dispatch/rows.h"

namespace turnout::dispatch {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksPerSm = 8;
constexpr int kTilesPerWarp = 4;  // of a long, full range
constexpr int kTileShift = 3;
constexpr int kTileSegments = 1 << kTileShift;
// Each half of L2 keeps its own copy of what it reads, and the output passes through as well.
constexpr int kSlabsInL2 = 8;

// A slab is 2^shift segments wide.
struct Tiling {
  int shift;

  __host__ __device__ int rows() const { return kTileSegments >> shift; }
  __host__ __device__ int pieces() const { return kWarpSize << shift; }
  __device__ int row_of(int segment) const { return segment >> shift; }
  __device__ uint32_t piece_of(int segment) const { return segment * kWarpSize & (pieces() - 1); }
};

// Moves the tile that starts at `row` and, for this lane, at `piece`. Only the first `rows` rows exist.
template <typename Move>
__device__ __forceinline__ void move_tile(const Gather& gather, Interval range, Tiling tiling, int64_t row,
                                          int rows, uint32_t piece) {
  using Word = Move::Word;
  const auto pieces = static_cast<uint32_t>(gather.out.cols);
  WeightedRow source;
  if (lane_index() < rows && range.contains(row + lane_index())) source = gather.source(row + lane_index());

  Word words[kTileSegments];
#pragma unroll
  for (int i = 0; i < kTileSegments; ++i) {
    const int token = __shfl_sync(kAllLanes, source.row, tiling.row_of(i));
    const uint32_t column = piece + tiling.piece_of(i);
    words[i] = token >= 0 && column < pieces ? __ldcg(word_at<Word>(gather.x, token, column)) : Word{};
  }
#pragma unroll
  for (int i = 0; i < kTileSegments; ++i) {
    const Word word = Move::apply(words[i], __shfl_sync(kAllLanes, source.weight, tiling.row_of(i)));
    const uint32_t column = piece + tiling.piece_of(i);
    if (tiling.row_of(i) < rows && column < pieces) {
      __stcs(word_at<Word>(gather.out, row + tiling.row_of(i), column), word);
    }
  }
}

template <typename Move>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    gather_rows(Gather gather, Tiling tiling, uint32_t slab_blocks) {
  ptx::await_previous_kernel();
  const Interval range = gather.range.within(gather.out.rows);
  const Interval written = gather.written_rows();
  const auto rows = static_cast<uint32_t>(written.size());
  const uint32_t slab_tiles = (rows + tiling.rows() - 1) >> (kTileShift - tiling.shift);
  const uint32_t slab = blockIdx.x / slab_blocks;
  const uint32_t block_tiles = ceil_div(slab_tiles, slab_blocks * kWarps) * kWarps;
  const uint32_t first = blockIdx.x % slab_blocks * block_tiles;
  for (uint32_t tile = first + warp_index(); tile < min(first + block_tiles, slab_tiles); tile += kWarps) {
    const uint32_t row = tile * tiling.rows();
    move_tile<Move>(gather, range, tiling, written.begin + row, min(rows - row, tiling.rows()),
                    slab * tiling.pieces() + lane_index());
  }
}

// The widest slab that the rows fill and, if there are copies to gain from, that stays in L2. A slab that
// is somewhat too large still gains.
Tiling choose_tiling(const Gather& gather, int64_t word_bytes) {
  const int64_t l2_bytes = cuda::current_device().l2_bytes;
  const auto slab_bytes = [&](Tiling tiling) { return gather.x.rows * tiling.pieces() * word_bytes; };
  const bool reuses = gather.out.rows > gather.x.rows && slab_bytes({0}) <= l2_bytes;
  const auto too_wide = [&](Tiling tiling) {
    return tiling.pieces() > gather.out.cols || (reuses && slab_bytes(tiling) > l2_bytes / kSlabsInL2);
  };
  Tiling tiling{kTileShift};
  while (tiling.shift > 0 && too_wide(tiling)) --tiling.shift;
  return tiling;
}

// As far as the host can tell.
int64_t most_rows(const Gather& gather) {
  if (gather.range.on_device()) return gather.out.rows;
  return gather.written_rows().size();
}

template <typename Move>
void launch_gather(void* stream, Gather gather) {
  constexpr int kWordBytes = sizeof(typename Move::Word);
  gather.x = in_words(gather.x, kWordBytes);
  gather.out = in_words(gather.out, kWordBytes);
  const Tiling tiling = choose_tiling(gather, kWordBytes);
  const int64_t slabs = ceil_div<int64_t>(gather.out.cols, tiling.pieces());
  int64_t slab_blocks = ceil_div<int64_t>(most_rows(gather), tiling.rows() * kWarps);
  if (!gather.zero_fill && gather.range.on_device()) {
    const int64_t resident = ceil_div<int64_t>(cuda::current_device().sm_count * kBlocksPerSm, slabs);
    slab_blocks = std::min(slab_blocks, std::max(resident, slab_blocks / kTilesPerWarp));
  }
  cuda::launch(gather_rows<Move>, {slabs * slab_blocks, kWarps * kWarpSize}, stream, gather, tiling,
               static_cast<uint32_t>(slab_blocks));
}

}  // namespace

void run_gpu(void* stream, const Gather& gather) {
  const bool has_copies = gather.position && gather.out.rows > gather.x.rows && gather.x.rows > 0;
  if (has_copies && has_words(gather.x, 16) && has_words(gather.out, 16)) return spread_gpu(stream, gather);
  if (gather.weighted()) {
    return dispatch_piece(gather.x, gather.out,
                          [&]<typename Piece>() { launch_gather<Scale<Piece>>(stream, gather); });
  }
  const auto suits = [&](int bytes) {
    return size_of(gather.x.dtype) == bytes || (has_words(gather.x, bytes) && has_words(gather.out, bytes));
  };
  if (suits(16)) return launch_gather<Copy<uint4>>(stream, gather);
  if (suits(8)) return launch_gather<Copy<uint64_t>>(stream, gather);
  if (suits(4)) return launch_gather<Copy<uint32_t>>(stream, gather);
  if (suits(2)) return launch_gather<Copy<uint16_t>>(stream, gather);
  launch_gather<Copy<uint8_t>>(stream, gather);
}

}  // namespace turnout::dispatch
