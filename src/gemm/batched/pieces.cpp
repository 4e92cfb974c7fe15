#include "gemm/batched/pieces.h"

#include <algorithm>

#include "cuda/device.h"
#include "gemm/batched/elementwise.h"
#include "gemm/cublaslt/batched.h"
#include "gemm/cublaslt/verdict.h"
#include "gemm/select.h"
#include "quant/jobs.h"
#include "turnout/cards.h"

namespace turnout::gemm::batched {
namespace {

Range piece_at(int64_t begin, int64_t step, int64_t length) {
  return {begin, std::min(step, length - begin)};
}

// Matrices of the shape of `like`, whose rows follow each other from batch to batch.
template <typename T>
MatrixStack in_scratch(T* data, const MatrixStack& like) {
  const Matrix& first = like.first;
  const int64_t pitch = scratch_pitch(first.cols);
  return {{data, first.rows, first.cols, pitch, 1, kFloatType<T>}, like.count, first.rows * pitch};
}

// Room for partial sums of the small results that cuBLASLt splits along the depth, up to what it asks for on
// Hopper.
int64_t blas_workspace_bytes(const Extent& piece) {
  constexpr int64_t kBytesPerElement = 256;
  const int64_t elements = piece.batches * piece.rows * piece.cols;
  return clamp(elements * kBytesPerElement, int64_t{4} << 20, int64_t{32} << 20);
}

[[maybe_unused]] void multiply_packed(const Queue& queue, const Product& piece, GroupTable groups) {
  const auto all_rows = [](const MatrixStack& stack) {
    Matrix rows = stack.first;
    rows.rows *= stack.count;
    return rows;
  };
  const Matrix x = all_rows(piece.left.stored);
  groups.count = static_cast<int32_t>(piece.out.count);
  groups.rows = static_cast<int32_t>(x.rows);
  fill_equal_groups(queue.stream, groups);
  const quant::QuantizedTensor weights = piece.right.quantized();
  gemm::run(Stage::without_scratch(queue), {.groups = groups,
                                            .a = gemm::Operand::rows(x),
                                            .b = {.quantized = &weights, .transposed = true},
                                            .out = gemm::Operand::rows(all_rows(piece.out))});
}

}  // namespace

Pieces::Pieces(Call& call, const Product& product, const Plan& plan)
    : queue_(call.queue()), product_(product), plan_(plan) {
  const auto [batches, rows, cols, depth] = plan.piece;
  if (plan.stages_left)
    left_.data = call.scratch<BFloat16>(batches * staged_elements(product.left, rows, depth));
  if (plan.stages_right)
    right_.data = call.scratch<BFloat16>(batches * staged_elements(product.right, cols, depth));
  if (plan.through_accumulators) accumulators_ = call.scratch<float>(batches * rows * scratch_pitch(cols));
  if (plan.packed_right) {
    groups_ = GroupTable::carve(call, batches, batches * rows);
  } else if (queue_.on_gpu) {
    blas_workspace_bytes_ = blas_workspace_bytes(plan.piece);
    blas_workspace_ = call.scratch<char>(blas_workspace_bytes_);
  }
}

void Pieces::run() {
  const Extent& step = plan_.piece;
  const MatrixStack& out = product_.out;
  for (int64_t batch = 0; batch < out.count; batch += step.batches) {
    for (int64_t row = 0; row < out.first.rows; row += step.rows) {
      for (int64_t col = 0; col < out.first.cols; col += step.cols) {
        run_place({piece_at(batch, step.batches, out.count), piece_at(row, step.rows, out.first.rows),
                   piece_at(col, step.cols, out.first.cols)});
      }
    }
  }
}

void Pieces::run_place(const Place& place) {
  const MatrixStack c = window(product_.c, place.batches, place.rows, place.cols);
  const MatrixStack out = window(product_.out, place.batches, place.rows, place.cols);
  if (!plan_.through_accumulators)
    return multiply({.c = c, .out = out, .alpha = product_.alpha, .beta = product_.beta}, place, 0);

  const MatrixStack accumulators = in_scratch(accumulators_, out);
  multiply({.out = accumulators}, place, 0);
  for (int64_t depth = plan_.piece.depth; depth < product_.depth(); depth += plan_.piece.depth)
    multiply({.c = accumulators, .out = accumulators, .beta = 1}, place, depth);
  batched::run(
      queue_,
      {.out = out, .accumulators = accumulators, .c = c, .alpha = product_.alpha, .beta = product_.beta});
}

// Gives `piece` its operands.
void Pieces::multiply(Product piece, const Place& place, int64_t first_depth) {
  const Range depth = piece_at(first_depth, plan_.piece.depth, product_.depth());
  piece.allow_tf32 = product_.allow_tf32;
  piece.left = product_.left.window(place.batches, place.rows, depth);
  piece.right = product_.right.window(place.batches, place.cols, depth);
  if (product_.native_mxfp8 && multiply_natively(piece)) return;
  piece.left = staged(piece.left, left_, {place.batches.begin, place.rows.begin, depth.begin});
  piece.right = staged(piece.right, right_, {place.batches.begin, place.cols.begin, depth.begin});
  queue_.run([&] { run_on_cpu(piece); }, [&] { multiply_on_gpu(piece); });
}

Operand Pieces::staged(const Operand& operand, Staging& stage, const std::array<int64_t, 3>& corner) const {
  if (stage.data == nullptr) return operand;
  const Operand wide{in_scratch(stage.data, operand.stored), operand.transposed};
  if (stage.holds == corner) return wide;
  stage.holds = corner;
  if (operand.is_quantized()) {
    quant::run(queue_,
               quant::DequantizeJob{
                   .from = operand.quantized(), .columnwise = operand.columnwise, .out = wide.stored});
  } else {
    batched::run(queue_, {.out = wide.stored, .accumulators = operand.stored});
  }
  return wide;
}

bool Pieces::multiply_natively([[maybe_unused]] const Product& piece) const {
  if constexpr (kWithCuda) {
    return (cublaslt::passed_paths(cuda::current_device().index) & TURNOUT_PATH_BATCHED_MXFP8) != 0 &&
           fits_native_mxfp8(piece) &&
           cuda::blas_multiply(queue_.stream, column_major(piece), blas_workspace_, blas_workspace_bytes_);
  }
  return false;
}

void Pieces::multiply_on_gpu([[maybe_unused]] const Product& piece) const {
  if constexpr (kWithCuda) {
    if (plan_.packed_right) return multiply_packed(queue_, piece, groups_);
    if (cuda::blas_multiply(queue_.stream, column_major(piece), blas_workspace_, blas_workspace_bytes_))
      return;
    batched::run(queue_, {.out = piece.out,
                          .left = piece.left.matrices(),
                          .right = piece.right.matrices(),
                          .c = piece.c,
                          .alpha = piece.alpha,
                          .beta = piece.beta});
  }
}

}  // namespace turnout::gemm::batched
