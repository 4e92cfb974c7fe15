// A draft in memory. Every array lies in a heap block of exactly its size, so that AddressSanitizer sees any
// access outside it.
#pragma once

#include <string>
#include <vector>

#include "draft.h"

namespace turnout::fuzz {

using Bytes = std::vector<uint8_t>;

class PlacedTensor {
 public:
  PlacedTensor(const TensorDraft& draft, Random& random);

  const DLTensor* view() const { return &view_; }
  // Whether it is small enough to compute with, and in host memory.
  bool is_runnable() const { return is_runnable_; }
  bool is_unchanged() const { return memory_ == before_; }
  // Whether nothing has changed that its role protects.
  bool changed_only_where_allowed() const;

 private:
  // The byte of the memory at which each element starts.
  Integers element_starts() const;
  void fill(Random& random);

  TensorDraft draft_;
  Integers steps_;  // the strides, also if the view has none
  Bytes memory_;
  Bytes before_;
  DLTensor view_{};
  bool is_runnable_ = true;
};

class PlacedCall {
 public:
  PlacedCall(const Draft& draft, Random& random);

  turnout_status query(size_t& workspace_bytes) const;
  turnout_status run(size_t workspace_bytes) const;

  const std::map<std::string, PlacedTensor>& tensors() const { return tensors_; }

 private:
  turnout_status call(const turnout_context* context) const;

  Draft draft_;
  std::map<std::string, PlacedTensor> tensors_;
  Bytes args_;
};

std::string describe(const Draft& draft);

}  // namespace turnout::fuzz
