#include "gemm/products.h"

#include "gemm/backends.h"
#include "gemm/operands.h"

namespace turnout::gemm {

void run(const Queue& queue, const RowProduct& product) {
  if (product.groups.rows == 0 || output_width(product) == 0) return;
  run_on_backend(queue, product);
}

void run(const Queue& queue, const RowProductChain& chain) {
  const auto in_turn = [&] {
    run(queue, chain.first);
    run(queue, chain.second);
  };
  queue.run(in_turn, [&] {
    if (cuda::use_hopper() && hopper::supports(chain)) return hopper::run(queue.stream, chain);
    in_turn();
  });
}

void run(const Queue& queue, const GroupProduct& product) {
  if (product.groups.count == 0 || product.out.first.rows == 0 || product.out.first.cols == 0) return;
  run_on_backend(queue, product);
}

void run(const Queue& queue, const GroupSum& sum) {
  if (sum.groups.count == 0 || sum.out.cols == 0) return;
  queue.run([&] { cpu::run(sum); }, [&] { portable::run(queue.stream, sum); });
}

}  // namespace turnout::gemm
