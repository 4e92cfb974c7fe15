#include "experts/adapter.h"

#include "gemm/thin/products.h"

namespace turnout::experts {
namespace {

namespace thin = gemm::thin;

thin::Products products_over(const gemm::Problem& product, const gemm::Operand& wide,
                             const gemm::RowSlots& slots) {
  return {.groups = product.groups,
          .slots = slots,
          .wide = wide,
          .batch_invariant = product.batch_invariant,
          .allow_tf32 = product.allow_tf32};
}

}  // namespace

gemm::Segment fprop_term(Stage& stage, const Adapter& adapter, const gemm::Problem& fprop) {
  if (!adapter) return {};
  const DType dtype = fprop.a.dtype();
  thin::Products products = products_over(fprop, fprop.a, fprop.slots);
  products.projected = adapter.hidden ? adapter.hidden.matrix()
                                      : stage.take_matrix(dtype, fprop.groups.rows, adapter.padded_rank());
  Stage briefly = stage;
  products.factor = thin::pack(briefly, adapter.a.stack().transposed(), adapter.scale, dtype);
  thin::run(briefly, products);
  return {gemm::Operand::rows(products.projected), {thin::pack(stage, adapter.b.stack(), 1, dtype)}};
}

gemm::Segment backward_term(Stage& stage, const Adapter& adapter, const gemm::Problem& dgrad, bool is_run,
                            const AdapterInput& input) {
  if (!adapter) return {};
  const DType dtype = dgrad.a.dtype();
  thin::Products of_grad = products_over(dgrad, dgrad.a, dgrad.slots);
  of_grad.projected = stage.take_matrix(dtype, dgrad.groups.rows, adapter.padded_rank());
  if (adapter.grad_b) {
    of_grad.thin = adapter.hidden.matrix();
    of_grad.gradient = adapter.grad_b.stack();
  }
  Stage briefly = stage;
  if (is_run || adapter.grad_a) of_grad.factor = thin::pack(briefly, adapter.b.stack(), adapter.scale, dtype);
  thin::run(briefly, of_grad);

  if (adapter.grad_a) {
    thin::Products of_x = products_over(dgrad, input.rows, input.slots.weights ? input.slots : dgrad.slots);
    of_x.activation = input.activation;
    of_x.thin = of_grad.projected;
    of_x.gradient = adapter.grad_a.stack().transposed();
    thin::run(stage, of_x);
  }
  if (!is_run) return {};
  return {gemm::Operand::rows(of_grad.projected),
          {thin::pack(stage, adapter.a.stack().transposed(), 1, dtype)}};
}

}  // namespace turnout::experts
