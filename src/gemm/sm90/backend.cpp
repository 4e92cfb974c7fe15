#include "gemm/sm90/backend.h"

#include "cuda/device.h"
#include "gemm/operands.h"
#include "gemm/sm90/layouts.h"
#include "gemm/sm90/packed/backend.h"
#include "gemm/sm90/params.h"

namespace turnout::gemm::sm90 {
namespace {

void set_operand_a(Params& params, const Matrix& x, bool gather) {
  if (gather) {
    params.gathered = x;
  } else {
    params.a_map = cuda::map_ragged_rows(x);
  }
}

Params describe(const Problem& product, bool gather) {
  const Activation& activation = product.epilogue.activation;
  const bool paired_gates =
      product.epilogue.finish == Finish::kActivate && activation.gated && !activation.interleaved;
  MatrixStack w = product.b.data;
  MatrixStack second_w = product.second.b.data;
  if (paired_gates && !second_w) {
    const int64_t width = w.first.cols / 2;
    second_w = w.columns(width, width);
    w = w.columns(0, width);
  }
  const int64_t n = paired_gates ? 2 * round_up<int64_t>(w.first.cols, cuda::kBoxSide) : w.first.cols;
  const Extents extents{product.groups.count, product.groups.rows,         product.a.matrix().cols, n, false,
                        kOperandBoxes,        product.groups.likely_rows()};
  Params params = describe_epilogue(product, static_cast<int32_t>(n));
  params.tiling = choose_tiling(extents, cuda::usable_sms());
  params.fixed = static_cast<int32_t>(w.first.rows);
  params.split_k = second_w && !paired_gates;
  params.paired_gates = paired_gates;
  params.gate_columns = static_cast<int32_t>(paired_gates ? w.first.cols : 0);
  params.bias_in_vectors = loads_in_vectors(product.epilogue.bias, product.a.dtype());
  params.b_scales = product.b.scales;
  const bool k_major = is_k_major(w);
  set_operand_a(params, product.a.matrix(), gather);
  params.b_maps[0] = cuda::map_stack(as_stored(w, k_major));
  params.whole_lines = cuda::has_whole_lines(as_stored(w, k_major));
  if (second_w) params.b_maps[1] = cuda::map_stack(as_stored(second_w, k_major));
  if (const Segment& adapter = product.adapter) {
    params.adapter_rank = adapter.rank();
    params.adapter_steps = ceil_div(adapter.rank(), kTileK);
    params.adapter_a_map = cuda::map_ragged_rows(adapter.a.matrix());
    params.adapter_b_map = cuda::map_stack(adapter.b.data, params.adapter_box_rows());
  }
  return params;
}

bool takes_fprop_or_dgrad(const Problem& product) {
  const MatrixStack& w = product.b.data;
  const Scales& factors = product.b.scales;
  const bool k_major = is_k_major(w);
  const auto is_loadable = [&](const MatrixStack& stack) {
    return cuda::is_mappable(as_stored(stack, k_major));
  };
  return product.groups.rows > 0 && can_read_rows(product.a.matrix()) && is_loadable(w) &&
         (!product.second.b || is_loadable(product.second.b.data)) && w.first.rows % kVector == 0 &&
         w.first.cols % kVector == 0 &&
         (!product.out || can_store(product.out.matrix(), product.a.dtype())) &&
         is_vectorizable(product.epilogue.preactivation) &&
         is_vectorizable(product.epilogue.grad_preactivation) &&
         (!factors || factors.line_run % kVector == 0);
}

bool takes_wgrad(const Problem& product) {
  const MatrixStack out = as_stored(product.out.data, is_k_major(product.out.data));
  return can_read_rows(product.a.matrix()) && can_read_rows(product.b.matrix()) &&
         can_store(out.first, product.a.dtype()) && out.stride % kVector == 0;
}

bool takes_with_next(const Problem& product) {
  const Problem& next = *product.next;
  return can_overlap_next(product) && !product.has_quantized_operand() && !next.has_quantized_operand() &&
         !product.scales_steps() && !next.scales_steps() && product.epilogue.finish == Finish::kActivate &&
         is_k_major(product.b.data) == is_k_major(next.b.data) && takes_fprop_or_dgrad(product) &&
         takes_fprop_or_dgrad(next);
}

void run_with_next(void* stream, const Problem& product) {
  Params first = describe(product, true);
  Params second = describe(*product.next, true);
  first.tiling = second.tiling = chained_tiling(first.tiling, second.tiling, cuda::usable_sms());
  dispatch_half(product.a.dtype(),
                [&]<typename T>() { launch_chain<T>(stream, first, second, is_k_major(product.b.data)); });
}

void run_wgrad(void* stream, const Problem& given) {
  // Storing along N is cheaper, but only A can be gathered.
  const Problem product = is_k_major(given.out.data) && !given.a.gathered ? transposed(given) : given;
  const Matrix& a = product.a.matrix();
  const Matrix& b = product.b.matrix();
  const Extents extents{product.groups.count, product.groups.rows,         a.cols, b.cols, true,
                        kOperandBoxes,        product.groups.likely_rows()};
  Params params{.groups = product.groups,
                .tiling = choose_tiling(extents, cuda::usable_sms()),
                .fixed = static_cast<int32_t>(a.cols),
                .n = static_cast<int32_t>(b.cols),
                .accumulate = product.epilogue.accumulate,
                .slots = product.slots,
                .out = product.out.data,
                .b_scales = product.b.scales};
  set_operand_a(params, a, product.a.gathered);
  params.b_maps[0] = cuda::map_ragged_rows(b);
  dispatch_half(a.dtype, [&]<typename T>() { launch_wgrad<T>(stream, params); });
}

}  // namespace

Params describe_epilogue(const Problem& product, int32_t n) {
  const Epilogue& epilogue = product.epilogue;
  Params params{
      .groups = product.groups,
      .n = n,
      .zero_fill = epilogue.zero_fill,
      .slots = product.slots,
      .out = product.out.data,
      .bias = epilogue.bias,
      .activation = epilogue.activation,
      .preactivation = epilogue.preactivation,
      .grad_preactivation = epilogue.grad_preactivation,
      .dots = epilogue.dots,
      .second_chunk = epilogue.activation.interleaved ? kVector : (epilogue.activation.gated ? n : 0)};
  if (product.only_stores()) params.slots.weights = {};
  return params;
}

bool takes(const Problem& product) {
  if (product.kind == Kind::kBgrad || product.kind == Kind::kEpilogue) return false;
  if (!can_number_rows(product.groups)) return false;
  if (product.b.quantized != nullptr) return packed::sm90::takes(product);
  if (product.next != nullptr) return takes_with_next(product);
  if (product.scales_steps()) return takes_scaled(product);
  if (!is_basic(product)) return false;
  return product.kind == Kind::kWgrad ? takes_wgrad(product) : takes_fprop_or_dgrad(product);
}

void run(void* stream, const Problem& product, void* /*workspace*/) {
  if (product.b.quantized != nullptr) return packed::sm90::run(stream, product);
  if (product.next != nullptr) return run_with_next(stream, product);
  if (product.scales_steps()) return run_scaled(stream, product);
  if (product.kind == Kind::kWgrad) return run_wgrad(stream, product);
  const Params params = describe(product, product.a.gathered);
  dispatch_half(product.a.dtype(), [&]<typename T>() {
    launch_fprop_or_dgrad<T>(stream, params, product.epilogue.finish, is_k_major(product.b.data));
  });
}

}  // namespace turnout::gemm::sm90
