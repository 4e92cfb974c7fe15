#include "cuda/device.h"
#include "gemm/device/packed/lines.cuh"
#include "gemm/sm90/backend.h"
#include "gemm/sm90/large_packed/backend.h"
#include "gemm/sm90/large_packed/pipeline.cuh"
#include "gemm/sm90/layouts.h"
#include "gemm/sm90/packed/codes.cuh"

namespace turnout::gemm::sm90::large_packed {
namespace {

using quant::QuantizedTensor;

int step_terms(const quant::Format& format) {
  return 8 * packed::kQuadBytes / quant::element_bits(format.family);
}

bool pairs_gates(const Problem& product) {
  return product.multiplies_pairs() && !product.epilogue.activation.interleaved;
}

// A dgrad's global scale changes only between parts.
bool halves_weight(const Problem& product) {
  if (product.second.b) return false;
  return product.kind == Kind::kFprop ? pairs_gates(product) : product.b.quantized->row.global.cols == 2;
}

Matrix reordered_rows(const Problem& product, void* workspace) {
  const Matrix& a = product.a.matrix();
  return Matrix::packed(workspace, a.dtype, a.rows,
                        round_up<int64_t>(a.cols, step_terms(product.b.quantized->format)));
}

bool takes_fprop(const Problem& product) {
  return is_packed(product) && product.epilogue.finish != Finish::kActivateGrad &&
         (!product.second.b || pairs_gates(product));
}

// Float32 scales in 1x128 blocks change with every term, and weights are not to be rounded under them.
bool takes_dgrad(const Problem& product) {
  const QuantizedTensor& w = *product.b.quantized;
  const QuantizedTensor* up = product.second.b.quantized;
  const bool scales_lines = w.format.has_float_scales() && w.format.blocking == quant::Blocking::kLine;
  const bool few_globals =
      up == nullptr ? w.row.global.cols <= 2 : w.row.global.cols <= 1 && up->row.global.cols <= 1;
  return product.kind == Kind::kDgrad && has_packed_weights(product) && !product.b.transposed &&
         !product.b.columnwise && product.epilogue.finish != Finish::kActivate && !scales_lines &&
         few_globals;
}

Tiling tiling_of(const GroupTable& groups, int64_t depth, int n) {
  const int64_t most_tile_rows = groups.rows / kTileM + min_of(groups.count, groups.rows) + 2;
  const int64_t blocks = min_of<int64_t>(cuda::usable_sms(), most_tile_rows * ceil_div(n, kWideTileN));
  return {.tile_n = kWideTileN,
          .cluster = 1,
          .blocks = static_cast<int>(blocks),
          .tiles_ahead = depth <= 16 * kTileK ? kMaxTilesAhead : 2};
}

Launch describe(const Problem& product, const Matrix& rows) {
  const QuantizedTensor& w = *product.b.quantized;
  const bool dgrad = product.kind == Kind::kDgrad;
  const bool halved = halves_weight(product);
  const int parts = halved || product.second.b ? 2 : 1;
  const int lines = halved ? w.rows / 2 : w.rows;
  const bool paired = pairs_gates(product);
  const int n = dgrad ? w.cols : (paired ? 2 * round_up(lines, kBoxSide) : lines);
  Launch launch{.product = describe_epilogue(product, n),
                .first_lines = {0, halved ? lines : 0},
                .lines = lines,
                .elements = w.cols,
                .steps = ceil_div(dgrad ? lines : w.cols, step_terms(w.format)),
                .step_terms = step_terms(w.format),
                .adapter = product.adapter,
                .keeps_powers = !product.batch_invariant};
  Params& params = launch.product;
  params.fixed = dgrad ? lines : w.cols;
  params.split_k = dgrad && parts == 2;
  params.paired_gates = paired;
  params.gate_columns = paired ? lines : 0;
  params.tiling = tiling_of(product.groups, rows.cols, n);
  if (product.a.gathered) {
    params.gathered = rows;
  } else {
    params.a_map = cuda::map_ragged_rows(rows);
  }
  for (int part = 0; part < parts; ++part) {
    const QuantizedTensor& own = part == 1 && !halved ? *product.second.b.quantized : w;
    MatrixStack codes = packed::codes_in_pairs(own);
    codes.first = codes.first.row_range(launch.first_lines[part], lines);
    params.b_maps[part] = cuda::map_stack(codes, kBoxSide, dgrad ? kBoxSide : packed::kQuadBytes / 2);
  }
  launch.scales[0] = packed::place_scales(w, launch.step_terms);
  launch.scales[1] = product.second.b ? packed::place_scales(*product.second.b.quantized, launch.step_terms)
                                      : launch.scales[0];
  return launch;
}

}  // namespace

bool takes_shapes(const Problem& product) {
  if (product.b.quantized == nullptr || product.next != nullptr || product.rounds_rows) return false;
  const QuantizedTensor& w = *product.b.quantized;
  return (takes_fprop(product) || takes_dgrad(product)) && w.cols % (step_terms(w.format) / 4) == 0 &&
         w.rows % (halves_weight(product) ? 2 * kWarpSize : kVector) == 0 &&
         product.output_width() % kVector == 0 && (!product.out || product.out.dtype() == product.a.dtype());
}

bool takes(const Problem& product) {
  const bool dgrad = product.kind == Kind::kDgrad;
  const auto is_loadable = [&](const QuantizedTensor* weight) {
    if (weight == nullptr) return true;
    const bool loads_singly =
        weight->format.has_float_scales() || (dgrad && weight->format.family != quant::Family::kNvFp4);
    return packed::is_loadable(*weight) &&
           (loads_singly || packed::lie_in_words(*weight, step_terms(weight->format), StepScales::kWords));
  };
  return takes_shapes(product) && !(dgrad && product.a.gathered) && packed::is_aligned(product) &&
         is_loadable(product.b.quantized) && is_loadable(product.second.b.quantized) &&
         can_number_rows(product.groups) && can_read_rows(product.a.matrix()) &&
         is_vectorizable(product.out.matrix()) && is_vectorizable(product.epilogue.preactivation) &&
         is_vectorizable(product.epilogue.grad_preactivation);
}

int64_t workspace(const Problem& product) {
  if (product.kind != Kind::kFprop || !takes_shapes(product)) return 0;
  const Matrix rows = reordered_rows(product, nullptr);
  return rows.rows * rows.cols * size_of(rows.dtype);
}

void run(void* stream, const Problem& product, void* workspace) {
  const bool dgrad = product.kind == Kind::kDgrad;
  const Matrix rows = dgrad ? product.a.matrix() : reordered_rows(product, workspace);
  if (!dgrad)
    reorder_rows(stream, product.a.matrix(), product.a.gathered ? nullptr : product.groups.summary,
                 quant::element_bits(product.b.quantized->format.family), rows);
  const Launch launch = describe(product, rows);
  dispatch_half(rows.dtype, [&]<typename T>() {
    (dgrad ? launch_kernel<T, true> : launch_kernel<T, false>)(stream, launch, product.epilogue.finish);
  });
}

}  // namespace turnout::gemm::sm90::large_packed
