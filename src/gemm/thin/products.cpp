#include "gemm/thin/products.h"

#include "gemm/select.h"
#include "gemm/thin/steps.h"

namespace turnout::gemm::thin {
namespace {

// The rows are read once for each kRankStep of the rank. Beyond this, an H100 is faster with ordinary
// products.
constexpr int64_t kMostRankInOnePass = 32;
constexpr int64_t kVector = 8;

// Short parts fill the card evenly. But each part of a gradient costs as much memory traffic as 64 rows do.
// On an H100, the two balance at 640 rows.
int32_t rows_in_part(const Pass& pass) {
  constexpr int64_t kLeastRows = 256;
  constexpr int64_t kEnoughBlocks = 256;
  if (!pass.thin) return kLeastRows;
  return static_cast<int32_t>(
      clamp<int64_t>(pass.groups.likely_rows() * pass.slices() / kEnoughBlocks, kLeastRows, kMostPartRows));
}

void sum_parts(const Stage& stage, const MatrixStack& parts, const PartRange* of_groups,
               const MatrixStack& to) {
  const SumParts sum{parts, of_groups, to, {stage.queue(), to, to.first.rows}};
  stage.for_each(sum.walk.items(), sum);
}

void run_in_one_pass(Stage stage, const Products& products) {
  Pass pass{
      .groups = products.groups,
      .slots = products.slots,
      .wide = products.wide.matrix(),
      .is_aligned = products.wide.matrix().rows_aligned() && products.wide.matrix().row_stride <= INT32_MAX,
      .gathered = products.wide.gathered,
      .activates = products.activation.has_value(),
      .activation = products.activation.value_or(Activation{}),
      .factor = products.factor,
      .thin = products.thin,
      .copy = products.copy,
      .width = static_cast<int32_t>(products.width()),
      .rank = static_cast<int32_t>(products.rank())};
  pass.part_rows = rows_in_part(pass);
  if (pass.factor) pass.row_sums = stage.take<float>(int64_t{pass.slices()} * pass.groups.rows * pass.rank);
  if (pass.thin) {
    pass.part_sums = stage.take_stack(DType::kFloat32, pass.parts(), pass.rank, pass.width);
    pass.of_groups = stage.take<PartRange>(pass.groups.count);
  }
  if (!stage.runs()) return;
  stage.queue().run([] {}, [&] { run_on_gpu(stage.queue().stream, pass); });
  if (pass.factor) {
    const SumSlices sum{pass.row_sums, pass.slices(), {pass.groups.summary, products.projected}};
    stage.for_each(sum.to.items(), sum);
  }
  if (pass.thin) sum_parts(stage, pass.part_sums, pass.of_groups, products.gradient);
}

void run_in_turn(Stage stage, const Products& products) {
  Problem common{.groups = products.groups,
                 .slots = products.slots,
                 .a = products.wide,
                 .allow_tf32 = products.allow_tf32};
  if (products.activation) {
    Problem activating = common;
    activating.kind = Kind::kEpilogue;
    activating.out = common.a =
        Operand::rows(stage.take_matrix(common.a.dtype(), common.groups.rows, products.width()));
    activating.epilogue = {.finish = Finish::kActivate, .activation = *products.activation};
    gemm::run(stage, activating);
  }
  if (products.factor) {
    Problem fprop = common;
    fprop.b = {products.factor.transposed()};
    fprop.out = Operand::rows(products.projected);
    fprop.batch_invariant = products.batch_invariant;
    gemm::run(stage, fprop);
  }
  if (!products.has_gradient()) return;
  const MatrixStack sums =
      stage.take_stack(DType::kFloat32, common.groups.count, products.rank(), products.width());
  Problem wgrad = common;
  wgrad.kind = Kind::kWgrad;
  wgrad.b = Operand::rows(products.thin);
  wgrad.out = {sums.transposed()};
  gemm::run(stage, wgrad);
  sum_parts(stage, sums, nullptr, products.gradient);
}

}  // namespace

MatrixStack pack(Stage& stage, const MatrixStack& values, float scale, DType dtype) {
  const int64_t rank = round_up<int64_t>(values.first.rows, kRankStep);
  const PackFactor work{values,
                        stage.take_stack(dtype, values.count, rank, values.first.cols),
                        scale,
                        {stage.queue(), values, rank}};
  stage.for_each(work.walk.items(), work);
  return work.to;
}

bool takes_one_pass(const Queue& queue, const GroupTable& groups, DType dtype, int64_t width, int64_t rank) {
  return queue.on_gpu && size_of(dtype) == 2 && rank <= kMostRankInOnePass && groups.rows > 0 &&
         groups.count > 0 && width > 0 && width % kVector == 0;
}

void run(Stage stage, Products products) {
  if (!products.factor && !products.has_gradient()) return;
  if (products.has_gradient() && products.slots.weights) {
    const Matrix weighted = stage.take_matrix(products.thin.dtype, products.groups.rows, products.thin.cols);
    const WeighRows work{products.thin.data, products.slots, {products.groups.summary, weighted}};
    stage.for_each(work.to.items(), work);
    products.thin = weighted;
  }
  products.slots.weights = {};
  const bool in_one_pass = takes_one_pass(stage.queue(), products.groups, products.wide.dtype(),
                                          products.width(), products.rank());
  (in_one_pass ? run_in_one_pass : run_in_turn)(stage, products);
}

}  // namespace turnout::gemm::thin
