// A product that no backend takes whole, rewritten as ones that some do, in the same way on every device.
#pragma once

#include <functional>

#include "core/stage.h"
#include "gemm/quantizing_epilogue.h"
#include "gemm/select.h"

namespace turnout::gemm::fallback {

void run_fprop_or_dgrad(Stage stage, const Problem& product);
void run_wgrad(Stage stage, const Problem& product);

// Calls `store` on a product that only stores its accumulators, and then runs the epilogue of `product` on
// them.
using Store = std::function<void(Stage, const Problem&)>;
void store_then_finish(Stage stage, const Problem& product, const Store& store);
// The same for an epilogue that quantizes.
void store_then_quantize(Stage stage, const Problem& product, const Store& store);

inline void run(const Stage& stage, const Problem& product) {
  if (quantizes_results(product)) return store_then_quantize(stage, product, gemm::run);
  (product.kind == Kind::kWgrad ? run_wgrad : run_fprop_or_dgrad)(stage, product);
}

// Whether the products that take this one's place can gather its `a`.
bool can_gather(const Problem& product);

}  // namespace turnout::gemm::fallback
