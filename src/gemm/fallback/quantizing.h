// An epilogue with 8-bit results as a pass of its own, for core/each.h.
#pragma once

#include "core/stage.h"
#include "gemm/quantizing_epilogue.h"

namespace turnout::gemm {

// The epilogue of a product whose p has been stored.
struct DeferredEpilogue {
  Matrix stored;  // p, in aligned rows of bfloat16
  RowSlots slots;
  Matrix out;
  Epilogue epilogue;
  KeptRange range;

  // Takes the scratch for p.
  DeferredEpilogue(Stage& stage, const Problem& product);

  // What is to run in place of the product.
  Problem storing(Problem product) const;

  TURNOUT_HOST_DEVICE QuantizingEpilogue finisher() const {
    return {epilogue.activation,         range,        out, epilogue.preactivation,
            epilogue.grad_preactivation, epilogue.dots};
  }

  TURNOUT_HOST_DEVICE void activate(const quant::BlockShare& share) const {
    finisher().activate_block(share, [&](int i) {
      const int column = finisher().first_column(share, i);
      return RunPair{run_at(share, column), epilogue.activation.gated
                                                ? run_at(share, finisher().second_column(column, share.width))
                                                : quant::Pairs{}};
    });
  }

  TURNOUT_HOST_DEVICE void differentiate(const quant::BlockShare& share,
                                         RunPair (&grads)[quant::kRunsPerThread]) const {
    // All loads start before the routing weight's two, which wait for each other.
    const KeptShare kept = finisher().load_kept(share);
    quant::Pairs given[quant::kRunsPerThread] = {};
    for (int i = 0; i < quant::kRunsPerThread && share.has(i); ++i) given[i] = run_at(share, share.column(i));
    finisher().differentiate_block(
        share, kept, share.has(0) ? slots.weight(share.row) : 0.0F, [&](int i) { return given[i]; }, grads);
  }

 private:
  TURNOUT_HOST_DEVICE quant::Pairs run_at(const quant::BlockShare& share, int column) const {
    return quant::load_pairs<quant::Pairs>(stored, true, share.row, column);
  }
};

template <Finish kFinish>
struct QuantizingPass {
  quant::BlockItems items;
  DeferredEpilogue deferred;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    items.with_share(item, [&](const quant::BlockShare& share) {
      if constexpr (kFinish == Finish::kActivate) {
        deferred.activate(share);
      } else {
        RunPair grads[quant::kRunsPerThread];
        deferred.differentiate(share, grads);
      }
    });
  }
};

}  // namespace turnout::gemm
