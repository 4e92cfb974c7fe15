// Writes valid calls, by the rules in the C API's headers.
#pragma once

#include <string>

#include "draft.h"

namespace turnout::fuzz {

// What a quantized tensor's buffers follow from.
struct Quantization {
  turnout_format format = TURNOUT_FORMAT_MXFP8;
  turnout_arrangement arrangement = TURNOUT_ARRANGEMENT_WHOLE;
  int32_t block_rows = 0;
  int32_t block_cols = 0;  // for the formats that only weights have, and otherwise 0
  bool swizzled = false;
  bool zero_points = false;
  DLDataType scale_type = kUInt8;
  bool hadamard = false;
  bool transposed = false;
  bool rowwise = true;
  bool columnwise = false;
  int64_t parts = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  Integers splits;

  bool is_fp8() const { return format == TURNOUT_FORMAT_FP8 || format == TURNOUT_FORMAT_FP8_E5M2; }
  bool is_for_weights() const { return block_cols != 0; }
  // Of the values that it stands for.
  Integers shape() const;
  Integers scale_shape(bool column_copy) const;
};

class Author {
 public:
  Author(Draft& draft, Random& random) : draft(draft), random(random) {}

  bool maybe() { return random.one_in(2); }
  // Mostly small, and sometimes past a block of 128.
  int64_t length() { return random.pick({0, 1, 2, 3, 5, 7, 8, 16, 17, 32, 33, 48, 64, 131}); }
  int64_t few(int64_t least = 1) { return least + random.below(4); }
  DLDataType float_type() { return random.pick({kFloat32, kBFloat16, kFloat16}); }
  DLDataType index_type() { return random.pick({kInt32, kInt64}); }
  // `count` sizes that add up to at most `total`.
  Integers sizes(int64_t count, int64_t total);

  int64_t set(const std::string& name, int64_t value) { return draft.integers[name] = value; }
  bool flag(const std::string& name) { return set(name, random.below(2)) != 0; }
  void input(const std::string& name, DLDataType dtype, const Integers& shape, const Integers& values = {});
  void output(const std::string& name, DLDataType dtype, const Integers& shape);
  // With values from `low` up to `end`.
  void indices(const std::string& name, DLDataType dtype, const Integers& shape, int64_t low, int64_t end);
  // In the field itself, or in the tensor that is added to it.
  void scalar(const std::string& name, int64_t value);

  // Any format with any of its options, and only a row-wise copy.
  Quantization any_format(bool can_split = false);
  void quantized(const std::string& name, const Quantization& layout, Role role = Role::kInput);

  Draft& draft;
  Random& random;
};

inline int64_t pieces(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }
inline int64_t padded(int64_t length, int64_t multiple) { return pieces(length, multiple) * multiple; }

}  // namespace turnout::fuzz
