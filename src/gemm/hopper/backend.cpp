#include "gemm/hopper/backend.h"

#include <utility>

#include "cuda/device.h"
#include "gemm/hopper/layouts.h"
#include "gemm/hopper/params.h"
#include "gemm/operands.h"

namespace turnout::gemm::hopper {
namespace {

int32_t factor_run(const RowProduct& product) {
  return static_cast<int32_t>(product.factors ? ceil_div(sums_width(product), product.factors.cols) : 0);
}

void set_operand_a(Params& params, const Matrix& x, bool gather) {
  if (gather) {
    params.gathered = x;
  } else {
    params.a_map = cuda::map_ragged_rows(x);
  }
}

Params describe(const RowProduct& product, bool gather) {
  const Activation& activation = product.activation;
  const bool paired_gates =
      product.epilogue == Epilogue::kActivate && activation.gated && !activation.interleaved;
  MatrixStack w = product.w;
  MatrixStack second_w = product.second_w;
  if (paired_gates && !second_w) {
    const int64_t width = w.first.cols / 2;
    second_w = w.columns(width, width);
    w = w.columns(0, width);
  }
  const int64_t n = paired_gates ? 2 * round_up<int64_t>(w.first.cols, cuda::kBoxSide) : w.first.cols;
  const Extents extents{product.groups.count, product.groups.rows, product.x.cols, n, false};
  Params params{.groups = product.groups,
                .tiling = choose_tiling(extents, cuda::usable_sms()),
                .fixed = static_cast<int32_t>(w.first.rows),
                .n = static_cast<int32_t>(n),
                .split_k = second_w && !paired_gates,
                .paired_gates = paired_gates,
                .gate_columns = static_cast<int32_t>(paired_gates ? w.first.cols : 0),
                .zero_fill = product.zero_fill,
                .slots = product.slots,
                .out = {product.out, 1, 0},
                .factors = product.factors,
                .factor_run = factor_run(product),
                .bias = product.bias,
                .bias_in_vectors = loads_in_vectors(product.bias, product.x.dtype),
                .activation = activation,
                .preactivation = product.preactivation,
                .grad_preactivation = product.grad_preactivation,
                .dots = product.dots};
  const bool k_major = is_k_major(w);
  set_operand_a(params, product.x, gather);
  params.b_maps[0] = cuda::map_stack(as_stored(w, k_major));
  params.whole_lines = cuda::has_whole_lines(as_stored(w, k_major));
  if (second_w) params.b_maps[1] = cuda::map_stack(as_stored(second_w, k_major));
  return params;
}

}  // namespace

bool supports(const RowProduct& product) {
  const bool k_major = is_k_major(product.w);
  const auto is_loadable = [&](const MatrixStack& w) { return cuda::is_mappable(as_stored(w, k_major)); };
  return product.groups.rows > 0 && can_read_rows(product.x) && is_loadable(product.w) &&
         (!product.second_w || is_loadable(product.second_w)) && product.w.first.rows % kVector == 0 &&
         product.w.first.cols % kVector == 0 && (!product.out || can_store(product.out, product.x.dtype)) &&
         is_vectorizable(product.preactivation) && is_vectorizable(product.grad_preactivation) &&
         factor_run(product) % kVector == 0;
}

bool supports(const RowProductChain& chain) {
  const auto& [first, second] = chain;
  const GroupTable& groups = first.groups;
  return groups.rows <= int64_t{kMostChainedRows} * groups.count && groups.progress != nullptr &&
         first.gather && !first.zero_fill && !second.zero_fill &&
         is_k_major(first.w) == is_k_major(second.w) && supports(first) && supports(second);
}

bool supports(const GroupProduct& product) {
  const MatrixStack out = as_stored(product.out, is_k_major(product.out));
  return can_read_rows(product.x) && can_read_rows(product.y) && out.count > 0 &&
         can_store(out.first, product.x.dtype) && out.stride % kVector == 0;
}

void run(void* stream, const RowProduct& product) {
  const Params params = describe(product, product.gather);
  dispatch_half(product.x.dtype, [&]<typename T>() {
    launch_row_product<T>(stream, params, product.epilogue, is_k_major(product.w));
  });
}

void run(void* stream, const RowProductChain& chain) {
  Params first = describe(chain.first, true);
  Params second = describe(chain.second, true);
  first.tiling = second.tiling = chained_tiling(first.tiling, second.tiling, cuda::usable_sms());
  dispatch_half(chain.first.x.dtype,
                [&]<typename T>() { launch_chain<T>(stream, first, second, is_k_major(chain.first.w)); });
}

void run(void* stream, const GroupProduct& product) {
  Matrix a = product.x;
  Matrix b = product.y;
  MatrixStack out = product.out;
  // Storing along N is cheaper, but only A can be gathered.
  if (is_k_major(out) && !product.gather) {
    std::swap(a, b);
    out = out.transposed();
  }
  const Extents extents{product.groups.count, product.groups.rows, a.cols, b.cols, true};
  Params params{.groups = product.groups,
                .tiling = choose_tiling(extents, cuda::usable_sms()),
                .fixed = static_cast<int32_t>(a.cols),
                .n = static_cast<int32_t>(b.cols),
                .accumulate = product.accumulate,
                .slots = product.slots,
                .out = out,
                .factors = product.factors,
                .factor_run = static_cast<int32_t>(b.cols)};
  set_operand_a(params, a, product.gather);
  params.b_maps[0] = cuda::map_ragged_rows(b);
  dispatch_half(a.dtype, [&]<typename T>() { launch_group_product<T>(stream, params); });
}

}  // namespace turnout::gemm::hopper
