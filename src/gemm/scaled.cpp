#include "gemm/scaled.h"

#include "gemm/backends.h"

namespace turnout::gemm {
namespace {

// Only what an epilogue needs, with the type and the width that backends look for in the operands.
RowProduct epilogue_of(const RowProduct& product, const Matrix& sums) {
  RowProduct pass{.groups = product.groups,
                  .x = {.dtype = sums.dtype},
                  .slots = product.slots,
                  .w = {{.cols = sums.cols}},
                  .out = product.out,
                  .epilogue = product.epilogue,
                  .activation = product.activation,
                  .preactivation = product.preactivation,
                  .grad_preactivation = product.grad_preactivation,
                  .dots = product.dots};
  if (pass.epilogue == Epilogue::kActivate && pass.preactivation.data == sums.data) pass.preactivation = {};
  return pass;
}

}  // namespace

void run(const Queue& queue, const ScaledRowProduct& product) {
  if (product.groups.rows == 0 || product.out.cols == 0) return;
  run_on_backend(queue, product);
}

void run(const Queue& queue, const ScaledGroupProduct& product) {
  if (product.groups.count == 0 || product.out.first.rows == 0 || product.out.first.cols == 0) return;
  run_on_backend(queue, product);
}

void run_epilogue(const Queue& queue, const RowProduct& product, const Matrix& sums) {
  if (product.groups.rows == 0 || sums.cols == 0) return;
  const RowProduct pass = epilogue_of(product, sums);
  queue.run([&] { cpu::run_epilogue(pass, sums); },
            [&] { portable::run_epilogue(queue.stream, pass, sums); });
}

}  // namespace turnout::gemm
