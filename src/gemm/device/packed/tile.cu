// Works out a product's Params on the host.
#include "gemm/device/packed/codec.cuh"
#include "gemm/device/packed/tile.cuh"

namespace turnout::gemm::packed {
namespace {

// Whether codes can be copied in pieces, and scales in aligned words at 32-bit offsets from their group's.
bool loads_in_pieces(const quant::QuantizedTensor& weight) {
  const MatrixStack& codes = weight.row.codes;
  const MatrixStack& scales = weight.row.scales;
  const bool whole_pieces =
      codes.first.rows_aligned() && codes.stride % kPieceBytes == 0 &&
      int64_t{weight.cols} * quant::element_bits(weight.format.family) % (8 * kPieceBytes) == 0;
  const bool near = weight.swizzled ? int64_t{weight.rows} * weight.cols < INT32_MAX
                                    : std::abs(scales.first.row_stride) * scales.first.rows < INT32_MAX / 8;
  if (!whole_pieces || !near || !quant::is_aligned(scales.first.data, 4)) return false;
  if (weight.format.has_float_scales() || weight.swizzled) return true;
  // NVFP4's scales of a step fill all their words, and leave no room for a skew.
  const bool may_be_skewed = scales.first.row_stride % 4 != 0 || scales.stride % 4 != 0;
  return scales.first.col_stride == 1 && !(weight.format.family == Family::kNvFp4 && may_be_skewed);
}

ScalePlaces place_scales(const quant::QuantizedTensor& weight) {
  ScalePlaces places{};
  quant::dispatch_family(weight.format.family, [&]<Family kFamily>() {
    const auto at = [&](int group, int line, int block) {
      const quant::Decoder<kFamily> decoder(weight, {.index = group, .rows = weight.rows}, false);
      return reinterpret_cast<const uint8_t*>(
          decoder.stored_scale(line, block * quant::block_length(kFamily)));
    };
    const uint8_t* first = at(0, 0, 0);
    const int64_t per_line = at(0, 1, 0) - first;
    const int64_t in_32_lines = at(0, 32, 0) - first;
    const bool floats = weight.format.has_float_scales();
    places = {.first = first,
              .per_group = at(1, 0, 0) - first,
              .per_line = per_line,
              .per_32_lines = in_32_lines - 32 * per_line,
              .per_128_lines = at(0, 128, 0) - first - 4 * in_32_lines,
              .next_scale = floats ? 1 : at(0, 0, 1) - first,
              .next_word = at(0, 0, floats ? 1 : 4) - first};
    places.skewed = places.per_line % 4 != 0 || places.per_group % 4 != 0;
  });
  return places;
}

}  // namespace

bool is_aligned(const Problem& product) {
  const quant::QuantizedTensor* up = product.second.b.quantized;
  return product.a.matrix().rows_aligned() && loads_in_pieces(*product.b.quantized) &&
         (up == nullptr || loads_in_pieces(*up));
}

Params describe(const Problem& product) {
  const quant::QuantizedTensor* up = product.second.b.quantized;
  const bool pairs = product.multiplies_pairs();
  const Half first{.scales = place_scales(*product.b.quantized)};
  Half second = first;
  if (pairs) {
    second.first_column =
        static_cast<int32_t>(product.epilogue.activation.up_column(0, product.output_width()));
    second.of_second_weight = up != nullptr;
    second.first_line = second.of_second_weight ? 0 : second.first_column;
    if (second.of_second_weight) second.scales = place_scales(*up);
  } else {
    second.first_output = kHalfChannels;
  }
  const int32_t tile_outputs = pairs ? kHalfChannels : kChannels;
  return {.groups = product.groups,
          .x = sorted_rows(product, product.a),
          .out = product.out.matrix(),
          .epilogue = product.epilogue,
          .weights = {*product.b.quantized, up != nullptr ? *up : quant::QuantizedTensor{}},
          .halves = {first, second},
          .tile_outputs = tile_outputs,
          .lines_per_output = pairs && product.epilogue.activation.interleaved ? 2 : 1,
          .tile_cols = static_cast<int32_t>(ceil_div<int64_t>(product.output_width(), tile_outputs)),
          .aligned = is_aligned(product)};
}

}  // namespace turnout::gemm::packed
