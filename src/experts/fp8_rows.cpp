#include "experts/fp8_rows.h"

#include "experts/band_work.h"
#include "gemm/select.h"

namespace turnout::experts {

Matrix take_rows(Stage& stage, DType dtype, int64_t rows, int64_t width) {
  const int64_t row_bytes =
      size_of(dtype) == 1 ? width + 4 * ceil_div<int64_t>(width, quant::kTileSide) : width * size_of(dtype);
  return Matrix::packed(stage.take<uint8_t>(rows * row_bytes), dtype, rows, width);
}

void quantize_rows(const Stage& stage, const gemm::GroupTable& groups, const Matrix& values,
                   const Matrix& codes) {
  const quant::BlockItems items{groups.rows, static_cast<int32_t>(values.cols), &groups.summary->begin,
                                &groups.summary->end};
  stage.for_each(items.count(stage.queue()),
                 quant::QuantizeRows{items, values, values.rows_aligned(), nullptr, 1, codes,
                                     quant::scales_behind(codes)});
}

void quantize_tokens(Stage& stage, const SortedRows& sorted, const Matrix& tokens, DType dtype,
                     gemm::Problem& product) {
  const Matrix codes = take_rows(stage, dtype, sorted.groups().rows, tokens.cols);
  const Matrix position = sorted.token_slots(false).position;
  quant::QuantizeRows work{.items = {static_cast<int32_t>(tokens.rows), static_cast<int32_t>(tokens.cols)},
                           .x = tokens,
                           .aligned = tokens.rows_aligned(),
                           .positions = position.at<int32_t>(0),
                           .copies = static_cast<int32_t>(position.cols),
                           .codes = codes,
                           .scales = quant::scales_behind(codes)};
  const Matrix of_tokens = Matrix::packed(work.scales.data, DType::kFloat32, tokens.rows, work.scales.cols);
  product.a = {
      .data = {codes.row_range(0, tokens.rows), 1, 0}, .scales = {{of_tokens, 1, 0}}, .gathered = true};
  if (work.copies > 1 && gemm::quantizes_results(product) && gemm::gathers_codes(stage, product)) {
    work.positions = nullptr;
    work.copies = 1;
    work.scales = of_tokens;
  } else {
    product.a = scaled_rows(codes);
  }
  stage.for_each(work.items.count(stage.queue()), work);
}

Bands::Bands(Stage& stage, const SortedRows& sorted)
    : sorted_(sorted),
      count_(quant::bands_for(sorted.groups().rows, sorted.groups().count)),
      bands_(stage.take<quant::Band>(count_)),
      first_bands_(stage.take<int32_t>(sorted.groups().count)) {
  stage.for_each(sorted.groups().count, TabulateBands{sorted.groups(), count_, bands_, first_bands_});
}

gemm::Operand Bands::quantize_columns(Stage& stage, const gemm::Operand& rows, DType dtype) const {
  const int64_t columns = rows.matrix().cols;
  const gemm::RowSlots slots = sorted_.row_slots(false);
  const quant::QuantizeColumns job{
      .x = rows.matrix(),
      .order = rows.gathered ? slots.order : nullptr,
      .k = slots.k,
      .bands = bands_,
      .band_count = count_,
      .codes = stage.take_matrix(dtype, columns, int64_t{quant::kTileSide} * count_),
      .scales = stage.take<float>(columns * count_)};
  stage.launch(job);
  return {.data = {job.codes.transposed(), 1, 0},
          .scales = {.values = {{job.scales, columns, count_, 1, columns}, 1, 0}}};
}

void Bands::differentiate_and_sum(Stage stage, const gemm::DeferredEpilogue& deferred,
                                  const Matrix& out) const {
  auto* sums = stage.take<float>(count_ * out.cols);
  const DifferentiateBands work{bands_, static_cast<int32_t>(deferred.stored.cols), deferred, sums};
  stage.for_each(count_ * work.items_per_band(), work);
  stage.for_each(out.rows * out.cols, SumGroups{sorted_.groups(), first_bands_, sums, out});
}

}  // namespace turnout::experts
