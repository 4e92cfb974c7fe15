// The choice of a backend for a product.
#pragma once

#include "cuda/device.h"
#include "gemm/cpu/backend.h"
#include "gemm/hopper/backend.h"
#include "gemm/portable/backend.h"

namespace turnout::gemm {

template <typename Product>
void run_on_backend(const Queue& queue, const Product& product) {
  queue.run([&] { cpu::run(product); },
            [&] {
              if (cuda::use_hopper() && hopper::supports(product)) return hopper::run(queue.stream, product);
              portable::run(queue.stream, product);
            });
}

}  // namespace turnout::gemm
