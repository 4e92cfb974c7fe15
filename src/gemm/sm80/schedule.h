// The order in which the portable kernels take their work.
#pragma once

#include <bit>
#include <cstdint>

#include "gemm/groups.h"

namespace turnout::gemm::sm80 {

// Walks along the groups' work items, which are numbered one group after another.
class WorkCursor {
 public:
  TURNOUT_HOST_DEVICE WorkCursor(const GroupSpan* spans, int32_t count)
      : next_(spans), last_(spans + count) {}

  // Moves forward to the group that has `item`, or returns false if none has. A group has items_of(span)
  // items.
  template <typename ItemsOf>
  TURNOUT_HOST_DEVICE bool seek(int64_t item, ItemsOf items_of) {
    while (item >= end_) {
      if (next_ == last_) return false;
      end_ += items_of(*next_++);
    }
    return true;
  }

  TURNOUT_HOST_DEVICE GroupSpan span() const { return next_[-1]; }

  // The place of `item` among the `count` items of the current group.
  TURNOUT_HOST_DEVICE int64_t place(int64_t item, int64_t count) const { return item - (end_ - count); }

 private:
  const GroupSpan* next_;
  const GroupSpan* last_;
  int64_t end_ = 0;
};

// Divides numbers below 2^31 with one multiplication, as Granlund and Montgomery do.
class Divisor {
 public:
  explicit Divisor(int32_t divisor)
      : shift_(63 - std::countl_zero(static_cast<uint32_t>(divisor - 1))),
        factor_(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, divisor))) {}

  TURNOUT_HOST_DEVICE uint32_t divide(uint32_t value) const {
    return static_cast<uint32_t>(uint64_t{value} * factor_ >> shift_);
  }

 private:
  int shift_;
  uint32_t factor_;
};

struct TilePosition {
  int32_t row;
  int32_t col;
};

// Tiles go column by column within bands of rows, so that those in flight share their operands in L2. The
// last band takes a few rows more, which would otherwise fetch all the weights again for themselves.
TURNOUT_HOST_DEVICE TilePosition tile_at(uint32_t index, int32_t rows, int32_t cols) {
  constexpr int32_t kBandRows = 16;
  const int32_t last_first = max_of(rows - kBandRows / 4, 0) / kBandRows * kBandRows;
  const int32_t band_first = min_of(static_cast<int32_t>(index / kBandRows / cols) * kBandRows, last_first);
  const auto in_band = static_cast<int32_t>(index - band_first * cols);
  const int32_t band_rows = band_first == last_first ? rows - band_first : kBandRows;
  return {band_first + in_band % band_rows, in_band / band_rows};
}

}  // namespace turnout::gemm::sm80
