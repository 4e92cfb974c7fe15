#include "gemm/device/packed/lines.cuh"

namespace turnout::gemm::packed {
namespace {

int step_elements(const Operand& weight) { return 8 * kStepBytes / bits_of(weight); }

bool loads_in_pieces(const quant::QuantizedTensor& weight) {
  const MatrixStack& codes = weight.row.codes;
  return codes.first.rows_aligned() && codes.stride % kPieceBytes == 0 &&
         int64_t{weight.cols} * quant::element_bits(weight.format.family) % (8 * kPieceBytes) == 0;
}

Half half_of(const Operand& weight) {
  if (weight.quantized == nullptr) {
    const MatrixStack& values = weight.data;
    return {static_cast<const uint8_t*>(values.first.data), 2 * values.stride, 2 * values.first.col_stride};
  }
  const MatrixStack& codes = weight.quantized->row.codes;
  return {.codes = static_cast<const uint8_t*>(codes.first.data),
          .group_bytes = codes.stride,
          .line_bytes = codes.first.row_stride,
          .scales = place_scales(*weight.quantized, step_elements(weight))};
}

}  // namespace

int bits_of(const Operand& weight) {
  return weight.quantized != nullptr ? quant::element_bits(weight.quantized->format.family) : 16;
}

Product describe(const Problem& product, int distance) {
  const Operand& up = product.second.b;
  const Activation& activation = product.epilogue.activation;
  const bool pairs = product.multiplies_pairs();
  const Half first = half_of(product.b);
  Half second = up ? half_of(up) : first;
  if (pairs) {
    second.first_column = static_cast<int32_t>(activation.up_column(0, product.output_width()));
    second.first_line = up ? 0 : second.first_column;
  } else {
    second.first_output = distance;
  }
  return {.groups = product.groups,
          .x = sorted_rows(product, product.a),
          .out = product.out.matrix(),
          .epilogue = product.epilogue,
          .adapter = product.adapter,
          .halves = {first, second},
          .lines_per_output = pairs && activation.interleaved ? 2 : 1};
}

bool is_aligned(const Problem& product) {
  const quant::QuantizedTensor* up = product.second.b.quantized;
  return product.a.matrix().rows_aligned() && loads_in_pieces(*product.b.quantized) &&
         (up == nullptr || loads_in_pieces(*up));
}

bool have_tables(const Problem& product, int words) {
  const auto has_table = [&](const Operand& weight) {
    return weight.quantized == nullptr || lie_in_words(*weight.quantized, step_elements(weight), words);
  };
  return has_table(product.b) && has_table(product.second.b);
}

}  // namespace turnout::gemm::packed
