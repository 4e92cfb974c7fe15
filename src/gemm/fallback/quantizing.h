// An epilogue with 8-bit results as a pass of its own, for core/each.h.
#pragma once

#include "gemm/quantizing_epilogue.h"

namespace turnout::gemm {

template <Finish kFinish>
struct QuantizingPass {
  quant::BlockItems items;
  Matrix stored;  // p, in aligned rows of bfloat16
  RowSlots slots;
  Matrix out;
  Epilogue epilogue;
  KeptRange range;

  TURNOUT_HOST_DEVICE void operator()(int64_t item) const {
    const Activation& activation = epilogue.activation;
    const QuantizingEpilogue finisher{
        activation, range, out, epilogue.preactivation, epilogue.grad_preactivation, epilogue.dots};
    items.with_share(item, [&](const quant::BlockShare& share) {
      const auto run_at = [&](int column) {
        return quant::load_pairs<quant::Pairs>(stored, true, share.row, column);
      };
      if constexpr (kFinish == Finish::kActivate) {
        finisher.activate_block(share, [&](int i) {
          const int column = share.column(i) * (activation.interleaved ? 2 : 1);
          return RunPair{run_at(column), activation.gated
                                             ? run_at(finisher.second_column(column, share.width))
                                             : quant::Pairs{}};
        });
      } else {
        // All loads start before the routing weight's two, which wait for each other.
        const KeptShare kept = finisher.load_kept(share);
        quant::Pairs given[quant::kRunsPerThread] = {};
        for (int i = 0; i < quant::kRunsPerThread && share.has(i); ++i) given[i] = run_at(share.column(i));
        finisher.differentiate_block(share, kept, share.has(0) ? slots.weight(share.row) : 0.0F,
                                     [&](int i) { return given[i]; });
      }
    });
  }
};

}  // namespace turnout::gemm
