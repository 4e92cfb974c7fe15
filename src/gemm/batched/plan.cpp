#include "gemm/batched/plan.h"

#include <algorithm>

#include "gemm/cublaslt/batched.h"
#include "gemm/select.h"

namespace turnout::gemm::batched {
namespace {

bool has_few_rows(const Product& product) {
  const Operand& right = product.right;
  return right.is_quantized() && !right.transposed && right.blocks_along_depth() &&
         !product.left.transposed && product.out.first.rows <= kMostPackedBatchRows && !product.native_mxfp8;
}

double bytes_per_batch(const Product& product, const Plan& plan) {
  const auto [batches, rows, cols, depth] = plan.piece;
  double bytes = 0;
  if (plan.stages_left) bytes += 2 * static_cast<double>(staged_elements(product.left, rows, depth));
  if (plan.stages_right) bytes += 2 * static_cast<double>(staged_elements(product.right, cols, depth));
  if (plan.through_accumulators) bytes += 4 * static_cast<double>(rows * scratch_pitch(cols));
  return bytes;
}

// The plan with one axis halved, whichever saves the most.
Plan halve(const Product& product, const Plan& plan) {
  // The place of a swizzled scale depends on the length of its line.
  const auto can_cut = [](const Operand& operand, bool depth) {
    return !operand.swizzled || operand.blocks_along_depth() != depth;
  };
  Plan best = plan;
  const auto consider = [&](int64_t Extent::* axis) {
    Plan halved = plan;
    const int64_t length = plan.piece.*axis;
    halved.piece.*axis = std::min(length, round_up<int64_t>(ceil_div<int64_t>(length, 2), quant::kTileSide));
    halved.through_accumulators = plan.through_accumulators || halved.piece.depth < product.depth();
    if (bytes_per_batch(product, halved) < bytes_per_batch(product, best)) best = halved;
  };
  if (can_cut(product.left, false)) consider(&Extent::rows);
  if (can_cut(product.right, false)) consider(&Extent::cols);
  if (can_cut(product.left, true) && can_cut(product.right, true) && !plan.packed_right)
    consider(&Extent::depth);
  return best;
}

}  // namespace

Plan choose_plan(const Product& product, bool on_gpu, int64_t scratch_bytes) {
  const MatrixStack& out = product.out;
  const bool packs = on_gpu && has_few_rows(product);
  Plan plan{.piece = {1, out.first.rows, out.first.cols, product.depth()},
            .packed_right = packs,
            .stages_left = product.left.is_quantized() || packs,
            .stages_right = product.right.is_quantized() && !packs,
            .through_accumulators = packs || (on_gpu && !blas_can_finish(product))};
  const auto bound = static_cast<double>(scratch_bytes);
  while (bytes_per_batch(product, plan) > bound) {
    const Plan halved = halve(product, plan);
    if (bytes_per_batch(product, halved) >= bytes_per_batch(product, plan)) break;
    plan = halved;
  }
  const bool is_whole = plan.piece.rows == out.first.rows && plan.piece.cols == out.first.cols &&
                        plan.piece.depth == product.depth();
  if (!is_whole) return plan;
  const double fitting = bound / std::max(bytes_per_batch(product, plan), 1.0);
  const auto most = static_cast<int64_t>(clamp<double>(fitting, 1, kMaxGroups));
  plan.piece.batches = ceil_div(out.count, ceil_div(out.count, most));
  return plan;
}

}  // namespace turnout::gemm::batched
