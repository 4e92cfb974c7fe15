// The arguments that say which rows each local group has: their checks, and the group table that they give.
#pragma once

#include "core/call.h"
#include "gemm/groups.h"
#include "quant/layout.h"

namespace turnout::gemm {

class Grouping {
 public:
  // The first local group among all.
  struct Offset {
    DeviceScalar value;
    const char* name;
  };

  // `per_group` has the local groups along its first axis. Without `group_sizes`, the groups are the
  // `splits`, if there are any.
  Grouping(Call& call, const DLTensor* group_sizes, const Offset& offset, const Tensor& per_group,
           int64_t rows, const quant::QuantizedTensor* splits = nullptr);

  const GroupTable& table() const { return table_; }
  int64_t all_groups() const { return sizes_.rows; }
  // After Call::ready().
  void fill(const Call& call) const;

 private:
  void check_offset(int64_t offset, int64_t count) const;
  void check_values(const Call& call) const;

  const int32_t* split_offsets_ = nullptr;
  Matrix sizes_;
  Offset offset_;
  GroupTable table_;
};

}  // namespace turnout::gemm
