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

AdapterSteps::AdapterSteps(Stage& stage, const Adapter& adapter, gemm::Problem& product, bool is_run)
    : adapter_(adapter), product_(product) {
  if (!adapter) return;
  const DType dtype = product.a.dtype();
  const bool is_fprop = product.kind == gemm::Kind::kFprop;
  projected_ = is_fprop && adapter.hidden
                   ? adapter.hidden.matrix()
                   : stage.take_matrix(dtype, product.groups.rows, adapter.padded_rank());
  if (!is_run) return;
  product.adapter = {
      gemm::Operand::rows(projected_),
      {thin::pack(stage, is_fprop ? adapter.b.stack() : adapter.a.stack().transposed(), 1, dtype)}};
}

bool AdapterSteps::can_copy(const Queue& queue) const {
  return product_.adapter && thin::takes_one_pass(queue, product_.groups, product_.a.dtype(),
                                                  product_.a.matrix().cols, adapter_.padded_rank());
}

// Measured on an H100. Packed weights' kernels gain nothing from a copy.
bool AdapterSteps::copy_pays(const Queue& queue) const {
  constexpr int64_t kWidestGathering = 1024;
  constexpr int64_t kMostGatheredRows = 256;  // in the mean of a group
  const gemm::GroupTable& groups = product_.groups;
  return product_.a.gathered && product_.b.quantized == nullptr &&
         product_.product_width() > kWidestGathering &&
         groups.likely_rows() > kMostGatheredRows * groups.count && can_copy(queue);
}

// The pass over the product's `a`. `factor` is optional.
void AdapterSteps::read_rows(Stage stage, const MatrixStack* factor) const {
  thin::Products products = products_over(product_, product_.a, product_.slots);
  if (factor != nullptr) products.factor = thin::pack(stage, *factor, adapter_.scale, product_.a.dtype());
  products.projected = projected_;
  if (adapter_.grad_b) {
    products.thin = adapter_.hidden.matrix();
    products.gradient = adapter_.grad_b.stack();
  }
  if (copy_ && copy_.rows_aligned()) {
    products.copy = copy_;
    product_.a = gemm::Operand::rows(copy_);
  }
  thin::run(stage, products);
}

void AdapterSteps::project(const Stage& stage) const {
  if (!adapter_) return;
  const MatrixStack factor = adapter_.a.stack().transposed();
  read_rows(stage, &factor);
}

void AdapterSteps::differentiate(const Stage& stage, const AdapterInput& input) const {
  if (!adapter_) return;
  const MatrixStack factor = adapter_.b.stack();
  read_rows(stage, product_.adapter || adapter_.grad_a ? &factor : nullptr);
  if (!adapter_.grad_a) return;
  thin::Products products =
      products_over(product_, input.rows, input.slots.weights ? input.slots : product_.slots);
  products.activation = input.activation;
  products.thin = projected_;
  products.gradient = adapter_.grad_a.stack().transposed();
  thin::run(stage, products);
}

}  // namespace turnout::experts
