#include "quant/descriptor.h"

#include <array>
#include <bit>
#include <utility>

#include "quant/jobs.h"

namespace turnout::quant {
namespace {

Format read_format(const turnout_quantized& fields) {
  const auto index = bit_cast<uint32_t>(fields.format);
  require(index < kFormats.size(), "format must be a turnout_format, got ", index);
  const FormatEntry& entry = kFormats.at(index);
  const bool is_fp8 = entry.family == Family::kFp8;
  Format format{entry.family, is_fp8 ? Blocking::kPart : Blocking::kLine, entry.e5m2};
  int length = block_length(entry.family);
  if (is_fp8 && fields.block_rows == 1 && fields.block_cols == TURNOUT_WHOLE_ROW) {
    format.blocking = Blocking::kRow;
  } else if (fields.block_rows != 0 || fields.block_cols != 0) {
    if (entry.family == Family::kInt4 && (fields.block_cols == 64 || fields.block_cols == 128))
      length = fields.block_cols;
    const bool is_square = fields.block_rows == length && (is_fp8 || entry.family == Family::kNvFp4);
    require(fields.block_cols == length && (fields.block_rows == 1 || is_square), "block must be ",
            entry.blocks, " for ", entry.name, ", got ", fields.block_rows, "x", fields.block_cols);
    format.blocking = is_square ? Blocking::kSquare : Blocking::kLine;
  }
  if (entry.family == Family::kInt4) format.block_shift = std::countr_zero(static_cast<uint32_t>(length));
  require(fields.swizzled == 0 || format.scale_bytes() == 1, "only 8-bit scales can be swizzled, got ",
          entry.name);
  if (fields.hadamard != 0) {
    require(entry.family == Family::kNvFp4, "the Hadamard transform needs nvfp4, got ", entry.name);
    require(format.blocking == Blocking::kLine, "the Hadamard transform needs 1x16 blocks, got 16x16");
  }
  return format;
}

int read_length(int64_t length, const char* name) {
  require(length >= 0 && length <= kMaxLength, name, " must be between 0 and 2^30, got ", length);
  return static_cast<int>(length);
}

}  // namespace

Seed read_seed(Call& call, uint64_t host, const DLTensor* device) {
  const Tensor seed = call.optional_input(device, "seed");
  seed.expect_dtype({DType::kInt64, DType::kInt32, DType::kUInt64, DType::kUInt32});
  require(!seed || seed.numel() == 1, "seed must have one element, got shape ", seed);
  return {host, seed.data(), seed.dtype()};
}

Descriptor::Descriptor(Call& call, const turnout_quantized* given, const char* name, Access access)
    : access_(access) {
  read_versioned(given, &fields_, sizeof(fields_), name);
  try {
    read_layout();
    read_offsets(call);
    tensor_.row = read_copy(call, false);
    tensor_.col = read_copy(call, true);
    require(tensor_.row.present || tensor_.col.present, "row_data or col_data is required, got neither");
    if (tensor_.format.family == Family::kInt4)
      tensor_.format.float16_scales = tensor_.row.scales.first.dtype == DType::kFloat16;
    read_zero_points(call);
  } catch (const Error& error) {
    fail(error.status(), name, ": ", error.what());
  }
}

void Descriptor::read_layout() {
  const auto arrangement = bit_cast<uint32_t>(fields_.arrangement);
  require(arrangement <= TURNOUT_ARRANGEMENT_SPLITS, "arrangement must be a turnout_arrangement, got ",
          arrangement);
  const bool is_whole = arrangement == TURNOUT_ARRANGEMENT_WHOLE;
  require(!is_whole || fields_.num_parts == 0, "num_parts must be 0 for a whole tensor, got ",
          fields_.num_parts);
  require(!transposed() || is_whole || arrangement == TURNOUT_ARRANGEMENT_BATCHES,
          "interleaved batches and splits cannot be transposed");
  tensor_.format = read_format(fields_);
  tensor_.swizzled = fields_.swizzled != 0;
  tensor_.hadamard = fields_.hadamard != 0;
  tensor_.unsigned_hadamard = fields_.unsigned_hadamard != 0;
  require(tensor_.hadamard || !tensor_.unsigned_hadamard, "unsigned_hadamard needs the Hadamard transform");
  tensor_.is_split = arrangement == TURNOUT_ARRANGEMENT_SPLITS;
  if (tensor_.format.is_for_weights()) {
    require(!tensor_.is_split, "int4, and FP8 with a scale for each row, must not have splits");
    require(fields_.col_data == nullptr,
            "col_data must be left out for int4, and for FP8 with a scale for each row");
  }
  tensor_.parts = is_whole ? 1 : read_length(fields_.num_parts, "num_parts");
  tensor_.rows = read_length(fields_.rows, "rows");
  tensor_.cols = read_length(fields_.cols, "cols");
  if (tensor_.is_split) {
    require(tensor_.parts <= kMaxSplits, "there must be at most ", kMaxSplits, " splits, got ",
            tensor_.parts);
    tensor_.bands = bands_for(tensor_.rows, tensor_.parts);
  } else {
    tensor_.bands = read_length(int64_t{tensor_.parts} * pieces(tensor_.rows, kTileSide),
                                "the number of 128-row bands in all batches");
  }
}

void Descriptor::read_offsets(Call& call) {
  if (!tensor_.is_split)
    return require(fields_.offsets == nullptr, "offsets must be left out without splits");
  const Tensor offsets = take(call, fields_.offsets, "offsets").expect_dtype({DType::kInt32});
  offsets.expect_shape({2, tensor_.parts + 1}).expect_contiguous();
  tensor_.offsets = static_cast<int32_t*>(offsets.data());
}

Copy Descriptor::read_copy(Call& call, bool columnwise) const {
  const DLTensor* data = columnwise ? fields_.col_data : fields_.row_data;
  const DLTensor* scale = columnwise ? fields_.col_scale : fields_.row_scale;
  const char* data_name = columnwise ? "col_data" : "row_data";
  const char* scale_name = columnwise ? "col_scale" : "row_scale";
  Copy copy{.present = data != nullptr};
  require(copy.present || scale == nullptr, scale_name, " must be left out with ", data_name);
  if (copy.present) {
    copy.codes = arrange_codes(take(call, data, data_name), columnwise);
    copy.scales = arrange_scales(take(call, scale, scale_name), columnwise, access_);
  }
  read_global(call, columnwise, copy);
  return copy;
}

void Descriptor::read_global(Call& call, bool columnwise, Copy& copy) const {
  using Candidate = std::pair<const DLTensor*, const char*>;
  // In the order of GlobalScale.
  const std::array<Candidate, 3> candidates =
      columnwise ? std::array<Candidate, 3>{Candidate{fields_.col_amax, "col_amax"}}
                 : std::array<Candidate, 3>{{{fields_.row_amax, "row_amax"},
                                             {fields_.row_multiplier, "row_multiplier"},
                                             {fields_.row_divisor, "row_divisor"}}};
  const bool wanted = copy.present && tensor_.format.family == Family::kNvFp4;
  Tensor global;
  for (size_t kind = 0; kind < candidates.size(); ++kind) {
    const auto [buffer, name] = candidates.at(kind);
    if (buffer == nullptr) continue;
    require(
        wanted && !global && (kind == 0 || access_ == Access::kRead), name,
        " must be left out: only an nvfp4 copy has a global scale, just one, and quantizing gives an amax");
    global = take(call, buffer, name).expect_dtype({DType::kFloat32});
    copy.global_kind = static_cast<GlobalScale>(kind);
  }
  if (!wanted) return;
  require(static_cast<bool>(global), candidates[0].second, " is required for nvfp4, got none");
  if (global.rank() == 2 && !columnwise && !tensor_.is_split && access_ == Access::kRead) {
    global.expect_shape({tensor_.parts, kAnyLength});
    require(global.size(1) > 0 && tensor_.rows % global.size(1) == 0, global.name(), " must divide the ",
            tensor_.rows, " rows into equal runs, got shape ", global);
  } else {
    global.expect_shape({tensor_.parts});
  }
  if (access_ == Access::kWrite) global.expect_contiguous();
  copy.global = global.matrix();
}

void Descriptor::read_zero_points(Call& call) {
  if (fields_.row_zero_point == nullptr) return;
  Format& format = tensor_.format;
  require(format.family == Family::kInt4, "row_zero_point must be left out: only int4 has zero points");
  const Tensor points = take(call, fields_.row_zero_point, "row_zero_point").expect_dtype({DType::kUInt8});
  if (access_ == Access::kWrite) points.expect_contiguous();
  tensor_.zero_points = part_after_part(points, tensor_.rows, pieces(tensor_.cols, format.block()));
  format.has_zero_points = true;
}

Tensor Descriptor::take(Call& call, const DLTensor* buffer, const char* name) const {
  return access_ == Access::kWrite ? call.output(buffer, name) : call.input(buffer, name);
}

bool Descriptor::has_batches() const {
  return fields_.arrangement != TURNOUT_ARRANGEMENT_WHOLE && !tensor_.is_split;
}

MatrixStack Descriptor::like_values(const Tensor& buffer, int64_t rows, int64_t cols) const {
  if (fields_.arrangement != TURNOUT_ARRANGEMENT_INTERLEAVED) return part_after_part(buffer, rows, cols);
  buffer.expect_shape({rows, tensor_.parts, cols});
  return {{buffer.data(), rows, cols, buffer.stride(0), buffer.stride(2), buffer.dtype()},
          tensor_.parts,
          buffer.stride(1)};
}

MatrixStack Descriptor::part_after_part(const Tensor& buffer, int64_t rows, int64_t cols) const {
  if (has_batches()) return buffer.expect_shape({tensor_.parts, rows, cols}).stack();
  return {buffer.expect_shape({rows, cols}).matrix(), 1, 0};
}

MatrixStack Descriptor::in_bands(const Tensor& buffer, int64_t band_size) const {
  buffer.expect_shape({tensor_.bands, band_size}).expect_contiguous();
  return {Matrix::packed(buffer.data(), buffer.dtype(), 1, band_size), tensor_.bands, band_size};
}

MatrixStack Descriptor::arrange_values(const Tensor& values) const {
  if (transposed()) return like_values(values, tensor_.cols, tensor_.rows).transposed();
  return like_values(values, tensor_.rows, tensor_.cols);
}

MatrixStack Descriptor::arrange_codes(const Tensor& codes, bool columnwise) const {
  const Format& format = tensor_.format;
  if (element_bits(format.family) == 4) codes.expect_dtype({DType::kUInt8});
  codes.expect_dtype({DType::kUInt8, format.e5m2 ? DType::kFloat8E5M2 : DType::kFloat8E4M3});
  if (tensor_.is_split) codes.expect_contiguous();
  MatrixStack stack;
  if (!format.transposes(columnwise)) {
    stack = like_values(codes, tensor_.rows, format.code_bytes(tensor_.cols));
  } else if (tensor_.is_split) {
    stack = in_bands(codes, int64_t{tensor_.cols} * format.code_bytes(kTileSide));
  } else {
    stack = part_after_part(codes, tensor_.cols, format.code_bytes(tensor_.transposed_length(tensor_.rows)));
  }
  require(codes.numel() == 0 || codes.stride(-1) == 1, codes.name(),
          " must have stride 1 on its last axis, got ", codes.stride(-1));
  return stack;
}

MatrixStack Descriptor::arrange_scales(const Tensor& scales, bool columnwise, Access access) const {
  const Format& format = tensor_.format;
  if (format.has_float_scales()) {
    scales.expect_dtype({DType::kFloat32});
  } else if (format.family == Family::kInt4) {
    scales.expect_dtype({DType::kFloat16, DType::kBFloat16});
  } else {
    scales.expect_dtype(
        {DType::kUInt8, format.family == Family::kNvFp4 ? DType::kFloat8E4M3 : DType::kFloat8E8M0});
  }
  const bool packed = access == Access::kWrite || tensor_.swizzled;
  if (packed) scales.expect_contiguous();
  require(access == Access::kRead || is_aligned(scales.data(), 4), scales.name(),
          " must be aligned to 4 bytes, got address ", scales.data());
  if (format.scales_whole_parts()) {
    const bool is_whole = fields_.arrangement == TURNOUT_ARRANGEMENT_WHOLE;
    const Matrix column =
        (is_whole ? scales.expect_shape({1}) : scales.expect_shape({tensor_.parts, 1})).matrix();
    return {column, tensor_.parts, column.row_stride};
  }
  if (tensor_.is_split)
    return in_bands(scales, scale_grid(format, columnwise, kTileSide, tensor_.cols).size());

  const ScaleGrid grid = scale_grid(format, columnwise, tensor_.rows, tensor_.cols);
  std::array<int64_t, 2> bare{grid.outer, grid.inner};
  std::array<int64_t, 2> shape{grid.padded_outer, grid.padded_inner};
  if (grid.inner_first) {
    std::swap(bare[0], bare[1]);
    std::swap(shape[0], shape[1]);
  }
  if (!packed && scales.rank() >= 2 && scales.size(-2) == bare[0] && scales.size(-1) == bare[1]) shape = bare;
  const MatrixStack stack = part_after_part(scales, shape[0], shape[1]);
  return grid.inner_first ? stack.transposed() : stack;
}

MatrixStack Descriptor::arrange_scale_output(const Tensor& scales, bool columnwise) const {
  return arrange_scales(scales, columnwise, Access::kWrite);
}

void Descriptor::check_offsets(const Call& call) const {
  if (!tensor_.is_split || !call.checks_values()) return;
  const int count = tensor_.parts + 1;
  const std::vector<int64_t> offsets =
      call.read_indices(Matrix::packed(tensor_.offsets, DType::kInt32, 2, count));
  int64_t row = 0;
  int64_t band = 0;
  for (int index = 0; index < count; ++index) {
    const int64_t next_row = offsets[index];
    require(next_row >= row && next_row <= (index == 0 ? 0 : tensor_.rows),
            "offsets must rise from 0 to at most the ", tensor_.rows, " rows, got ", next_row, " at ", index);
    band += ceil_div<int64_t>(next_row - row, kTileSide);
    row = next_row;
    require(offsets[count + index] == band, "offsets must give split ", index, " band ", band, ", got ",
            offsets[count + index]);
  }
}

}  // namespace turnout::quant
