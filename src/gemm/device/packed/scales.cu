#include <bit>

#include "gemm/device/packed/scales.cuh"

namespace turnout::gemm::packed {
namespace {

// `at` gives the address for a group, a line and an element.
Places measure(const auto& at, int block, int size) {
  const auto* first = reinterpret_cast<const uint8_t*>(at(0, 0, 0));
  const auto to = [&](int group, int line, int element) {
    return reinterpret_cast<const uint8_t*>(at(group, line, element)) - first;
  };
  return {.first = first,
          .per_group = to(1, 0, 0),
          .per_line = to(0, 1, 0),
          .per_32_lines = to(0, 32, 0) - 32 * to(0, 1, 0),
          .per_128_lines = to(0, 128, 0) - 4 * to(0, 32, 0),
          .per_block = to(0, 0, block),
          .per_4_blocks = to(0, 0, 4 * block) - 4 * to(0, 0, block),
          .per_64_elements = to(0, 0, 64),
          .per_128_elements = to(0, 0, 128),
          .size = size,
          .skewed = ((reinterpret_cast<intptr_t>(first) | to(1, 0, 0) | to(0, 1, 0)) & 3) != 0};
}

// In the first `spared_steps`, what follows a line does no harm.
void plan_steps(Places& places, const quant::QuantizedTensor& weight, int step_elements, int spared_steps) {
  const int block = weight.format.block();
  places.line_bytes = ceil_div(weight.cols, block) * places.size;
  places.step_bytes = ceil_div(step_elements, block) * places.size;
  const int most_skew = places.skewed || places.step_bytes % 4 != 0 ? 4 - places.size : 0;
  places.span = round_up(places.step_bytes + most_skew, 4);
  const int64_t first_blocks = max_of(places.line_bytes - places.span + places.size, 0) / places.size;
  places.steps_in_line = static_cast<int32_t>(ceil_div<int64_t>(first_blocks * block, step_elements));
  const bool is_followed = !weight.swizzled && places.per_group >= places.span;
  places.readable_steps = max_of(places.steps_in_line, is_followed ? spared_steps : 0);
  places.last_group = weight.parts - 1;
}

// With room for the lines and blocks past the end, whose addresses are worked out but never read.
bool is_near(const Matrix& matrix) {
  return std::abs(matrix.row_stride) * (matrix.rows + 256) +
             std::abs(matrix.col_stride) * (matrix.cols + 32) <
         INT32_MAX / 8;
}

}  // namespace

WeightScales place_scales(const quant::QuantizedTensor& weight, int step_elements) {
  const int block = weight.format.block();
  const Matrix& globals = weight.row.global;
  WeightScales placed{
      .format = weight.format,
      .block_shift = std::countr_zero(static_cast<uint32_t>(block)),
      .globals = globals,
      .lines_per_global = static_cast<int32_t>(weight.rows / max_of<int64_t>(globals.cols, 1)),
      .global_kind = weight.row.global_kind};
  quant::dispatch_family(weight.format.family, [&]<Family kFamily>() {
    const auto scale_at = [&](int group, int line, int element) {
      return quant::Decoder<kFamily>(weight, {.index = group, .rows = weight.rows}, false)
          .stored_scale(line, element);
    };
    placed.scales = measure(scale_at, block, weight.format.scale_bytes());
  });
  const auto zero_point_at = [&](int group, int line, int element) {
    return weight.zero_points[group].at<uint8_t>(line, element / block);
  };
  plan_steps(placed.scales, weight, step_elements, weight.cols / step_elements);
  if (weight.format.has_zero_points) {
    placed.zero_points = measure(zero_point_at, block, 1);
    // Past the end of a line, their scales are zero.
    plan_steps(placed.zero_points, weight, step_elements, ceil_div(weight.cols, step_elements));
  }
  return placed;
}

bool are_near(const quant::QuantizedTensor& weight) {
  // Swizzled scales are padded to tiles of 128 lines, and of at most 128 elements.
  if (weight.swizzled)
    return round_up<int64_t>(weight.rows, 128) * round_up<int64_t>(weight.cols, 128) < INT32_MAX;
  return is_near(weight.row.scales.first) && is_near(weight.zero_points.first);
}

bool lie_in_words(const quant::QuantizedTensor& weight, int step_elements, int words) {
  const WeightScales placed = place_scales(weight, step_elements);
  const auto fit = [&](const Places& places) {
    const bool consecutive = places.per_block == places.size || weight.cols <= weight.format.block();
    const bool spills_into_next_tile = places.skewed && places.per_4_blocks != 0;
    return (consecutive || places.size == 4) && !spills_into_next_tile && places.span <= 4 * words;
  };
  return are_near(weight) && fit(placed.scales) &&
         (!weight.format.has_zero_points || fit(placed.zero_points));
}

}  // namespace turnout::gemm::packed
