#include "author.h"

#include <algorithm>

namespace turnout::fuzz {
namespace {

constexpr int64_t kSlotRows = 128;

bool is_four_bit(const Quantization& layout) {
  return layout.format == TURNOUT_FORMAT_MXFP4 || layout.format == TURNOUT_FORMAT_NVFP4 ||
         layout.format == TURNOUT_FORMAT_INT4;
}

int32_t block_length(const Quantization& layout) {
  if (layout.is_for_weights()) return layout.block_cols;
  if (layout.is_fp8()) return 128;
  return layout.format == TURNOUT_FORMAT_NVFP4 ? 16 : 32;
}

// A buffer that has part_shape(rows) for each part.
template <typename PartShape>
Integers part_after_part(const Quantization& layout, PartShape part_shape) {
  if (layout.arrangement == TURNOUT_ARRANGEMENT_SPLITS) {
    const Integers slot = part_shape(kSlotRows);
    const int64_t parts = std::max<int64_t>(1, std::min(layout.parts, layout.rows));
    return {(layout.rows + (kSlotRows - 1) * parts) / kSlotRows, slot[0] * slot[1]};
  }
  Integers shape = part_shape(layout.rows);
  if (layout.arrangement != TURNOUT_ARRANGEMENT_WHOLE) shape.insert(shape.begin(), layout.parts);
  return shape;
}

Integers like_values(const Quantization& layout, int64_t rows, int64_t cols) {
  if (layout.arrangement == TURNOUT_ARRANGEMENT_BATCHES) return {layout.parts, rows, cols};
  if (layout.arrangement == TURNOUT_ARRANGEMENT_INTERLEAVED) return {rows, layout.parts, cols};
  return {rows, cols};
}

Integers data_shape(const Quantization& layout, bool column_copy) {
  const int64_t per_byte = is_four_bit(layout) ? 2 : 1;
  if (!column_copy || (per_byte == 1 && !layout.is_fp8())) {
    return like_values(layout, layout.rows, pieces(layout.cols, per_byte));
  }
  return part_after_part(layout, [&](int64_t rows) {
    return Integers{layout.cols, pieces(padded(rows, layout.hadamard ? 16 : 1), per_byte)};
  });
}

Integers offsets_of(const Integers& splits) {
  Integers rows{0};
  Integers slots{0};
  for (const int64_t size : splits) {
    rows.push_back(rows.back() + size);
    slots.push_back(slots.back() + pieces(size, kSlotRows));
  }
  rows.insert(rows.end(), slots.begin(), slots.end());
  return rows;
}

}  // namespace

Integers Quantization::shape() const {
  return transposed ? like_values(*this, cols, rows) : like_values(*this, rows, cols);
}

Integers Quantization::scale_shape(bool column_copy) const {
  if (is_fp8() && block_rows == 0)
    return arrangement == TURNOUT_ARRANGEMENT_WHOLE ? Integers{1} : Integers{parts, 1};
  return part_after_part(*this, [&](int64_t part_rows) -> Integers {
    const int64_t lines = column_copy ? cols : part_rows;
    if (is_for_weights()) return {lines, is_fp8() ? 1 : pieces(cols, block_cols)};
    const int64_t blocks = pieces(column_copy ? part_rows : cols, block_length(*this));
    if (is_fp8() && block_rows == 1) return {blocks, padded(lines, 4)};
    if (is_fp8()) return {pieces(lines, 128), padded(blocks, 4)};
    if (column_copy && !is_four_bit(*this)) return {padded(blocks, 4), padded(lines, 128)};
    return {padded(lines, 128), padded(blocks, 4)};
  });
}

Integers Author::sizes(int64_t count, int64_t total) {
  Integers result(count);
  for (int64_t& size : result) {
    size = &size == &result.back() && maybe() ? total : random.below(total + 1);
    total -= size;
  }
  if (maybe()) std::ranges::reverse(result);
  return result;
}

void Author::input(const std::string& name, DLDataType dtype, const Integers& shape, const Integers& values) {
  draft.tensors[name] = {dtype, shape, Role::kInput, values};
}

void Author::output(const std::string& name, DLDataType dtype, const Integers& shape) {
  draft.tensors[name] = {dtype, shape, Role::kOutput};
}

void Author::indices(const std::string& name, DLDataType dtype, const Integers& shape, int64_t low,
                     int64_t end) {
  Integers values(1 + random.below(13));
  for (int64_t& value : values) value = low + random.below(std::max<int64_t>(end - low, 1));
  input(name, dtype, shape, values);
}

void Author::scalar(const std::string& name, int64_t value) {
  if (maybe()) return input(name + "_tensor", index_type(), {}, {value});
  set(name, value);
}

Quantization Author::any_format(bool can_split) {
  Quantization layout{.format = static_cast<turnout_format>(random.below(can_split ? 6 : 7))};
  if (layout.format == TURNOUT_FORMAT_INT4) {
    layout.block_rows = 1;
    layout.block_cols = random.pick({32, 64, 128});
    layout.zero_points = maybe();
    layout.scale_type = random.pick({kFloat16, kBFloat16});
    return layout;
  }
  if (layout.is_fp8()) layout.scale_type = kFloat32;
  if (layout.is_fp8()) layout.block_rows = random.pick({0, 1, 128});
  if (layout.block_rows == 1 && !can_split && maybe()) layout.block_cols = TURNOUT_WHOLE_ROW;
  if (layout.format == TURNOUT_FORMAT_NVFP4) layout.block_rows = random.pick({0, 1, 16});
  layout.swizzled = !layout.is_fp8() && maybe();
  return layout;
}

void Author::quantized(const std::string& name, const Quantization& layout, Role role) {
  const auto buffer = [&](const std::string& field, DLDataType dtype, const Integers& shape) {
    draft.tensors[name + field] = {dtype, shape, role};
  };
  set(name + "_format", layout.format);
  set(name + "_arrangement", layout.arrangement);
  set(name + "_block_rows", layout.block_rows);
  set(name + "_block_cols", layout.block_rows != 0 ? block_length(layout) : 0);
  set(name + "_swizzled", layout.swizzled ? 1 : 0);
  set(name + "_hadamard", layout.hadamard ? 1 : 0);
  set(name + "_transposed", layout.transposed ? 1 : 0);
  set(name + "_num_parts", layout.parts);
  set(name + "_rows", layout.rows);
  set(name + "_cols", layout.cols);
  if (layout.arrangement == TURNOUT_ARRANGEMENT_SPLITS) {
    draft.tensors[name + "_offsets"] = {kInt32, {2, layout.parts + 1}, role, offsets_of(layout.splits)};
  }
  for (const bool column_copy : {false, true}) {
    if (!(column_copy ? layout.columnwise : layout.rowwise)) continue;
    const std::string copy = column_copy ? "_col" : "_row";
    buffer(copy + "_data", kUInt8, data_shape(layout, column_copy));
    buffer(copy + "_scale", layout.scale_type, layout.scale_shape(column_copy));
    if (layout.zero_points) buffer(copy + "_zero_point", kUInt8, layout.scale_shape(column_copy));
    if (layout.format != TURNOUT_FORMAT_NVFP4) continue;
    Integers shape{layout.arrangement == TURNOUT_ARRANGEMENT_WHOLE ? 1 : layout.parts};
    const bool any_kind = role == Role::kInput && !column_copy;
    if (any_kind && layout.arrangement != TURNOUT_ARRANGEMENT_SPLITS && layout.rows % 2 == 0 && maybe())
      shape.push_back(2);
    buffer(copy + (any_kind ? random.pick<const char*>({"_amax", "_multiplier", "_divisor"}) : "_amax"),
           kFloat32, shape);
  }
}

}  // namespace turnout::fuzz
