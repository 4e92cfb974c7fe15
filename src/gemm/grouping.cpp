#include "gemm/grouping.h"

#include "core/each.h"
#include "gemm/fallback/steps.h"

namespace turnout::gemm {

Grouping::Grouping(Call& call, const DLTensor* group_sizes, const Offset& offset, const Tensor& per_group,
                   int64_t rows, const quant::QuantizedTensor* splits)
    : offset_(offset) {
  if (group_sizes == nullptr && splits != nullptr) {
    split_offsets_ = splits->offsets;
    sizes_ = Matrix::packed(call.scratch<int64_t>(splits->parts), DType::kInt64, splits->parts, 1);
  } else {
    sizes_ = call.input(group_sizes, "group_sizes").expect_shape({kAnyLength}).expect_index().matrix();
  }
  const int64_t count = per_group.size(0);
  require(count <= kMaxGroups, per_group.name(), " must have at most ", kMaxGroups, " groups, got ", count);
  check_offset(offset.value.device == nullptr ? offset.value.host : 0, count);
  table_ = GroupTable::carve(call, count, rows);
}

void Grouping::fill(const Call& call) const {
  if (split_offsets_ != nullptr)
    for_each_item(call.queue(), sizes_.rows, SizesOfSplits{split_offsets_, sizes_.at<int64_t>(0)});
  if (call.checks_values()) check_values(call);
  fill_group_table(call.queue(), sizes_, offset_.value, table_);
}

void Grouping::check_offset(int64_t offset, int64_t count) const {
  require(offset >= 0, offset_.name, " must not be negative, got ", offset);
  require(offset <= sizes_.rows - count, "group_sizes must cover the ", count, " local groups from ",
          offset_.name, " ", offset, " on, got ", sizes_.rows, " sizes");
}

void Grouping::check_values(const Call& call) const {
  check_offset(call.read_scalar(offset_.value), table_.count);
  int64_t rows_left = table_.rows;
  int64_t group = 0;
  for (const int64_t size : call.read_indices(sizes_)) {
    require(size >= 0, "group_sizes must not be negative, got ", size, " for group ", group);
    require(size <= rows_left, "group_sizes must add up to at most the ", table_.rows, " rows, got ", size,
            " for group ", group, " with ", rows_left, " rows left");
    rows_left -= size;
    ++group;
  }
}

}  // namespace turnout::gemm
