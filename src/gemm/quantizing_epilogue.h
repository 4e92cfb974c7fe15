// The activation and its gradient with 8-bit results, for Hopper's epilogues and for the fallback's pass
// alike.
//
// The formulas are problem.h's with T = bfloat16, and n is a multiple of 16. Each result is then quantized in
// blocks along its rows, which are packed, aligned and followed by their scales (quant/blocks.h):
//
// - out is FP8.
// - preactivation is uint8 for E3M4 (quant/e3m4.h): the gates and then the ups, each with blocks of their
//   own, whose scales follow kept_range.h.
// - grad_preactivation is FP8, in the order of the weights' columns. Where a block would hold the last gates
//   and the first ups, no one tile has all of it, so the gradient is stored as bfloat16.
#pragma once

#include "gemm/kept_range.h"
#include "gemm/problem.h"
#include "quant/e3m4.h"

namespace turnout::gemm {

inline bool quantizes_results(const Problem& product) {
  if (product.epilogue.finish == Finish::kStore) return false;
  return size_of(product.epilogue.finish == Finish::kActivate ? product.out.dtype()
                                                              : product.epilogue.preactivation.dtype) == 1;
}

inline bool can_quantize_gradient(const Activation& activation, int64_t width) {
  return !activation.gated || activation.interleaved || width % kScaleBlock == 0;
}

// Sixteen gates and their ups; or, where the two alternate, 32 consecutive values.
struct RunPair {
  quant::Pairs first;
  quant::Pairs second;

  TURNOUT_HOST_DEVICE RunPair deinterleaved() const {
    RunPair runs;
    TURNOUT_UNROLL
    for (int64_t i = 0; i < 8; ++i) {
      const uint32_t* words = (i < 4 ? first : second).words + i % 4 * 2;
      runs.first.words[i] = quant::lows_of(words[0], words[1]);
      runs.second.words[i] = quant::highs_of(words[0], words[1]);
    }
    return runs;
  }

  TURNOUT_HOST_DEVICE RunPair interleaved() const {
    RunPair runs;
    TURNOUT_UNROLL
    for (int64_t i = 0; i < 8; ++i) {
      uint32_t* words = (i < 4 ? runs.first : runs.second).words + i % 4 * 2;
      words[0] = quant::lows_of(first.words[i], second.words[i]);
      words[1] = quant::highs_of(first.words[i], second.words[i]);
    }
    return runs;
  }
};

// A thread's share of the kept pre-activations of a block.
struct KeptShare {
  quant::Words<16> gates[quant::kRunsPerThread];
  quant::Words<16> ups[quant::kRunsPerThread];
  float gate_scale;
  float up_scale;
};

// A share's columns count the activations.
struct QuantizingEpilogue {
  using Share = quant::BlockShare;
  static constexpr int kRuns = quant::kRunsPerThread;

  const Activation& activation;
  const KeptRange& range;
  const Matrix& out;
  const Matrix& preactivation;
  const Matrix& grad_preactivation;
  float* dots;

  // Where the first of the share's RunPair i lies among p's columns, and from that, where the second does.
  TURNOUT_HOST_DEVICE int first_column(const Share& share, int i) const {
    return share.column(i) * (activation.interleaved ? 2 : 1);
  }
  TURNOUT_HOST_DEVICE int second_column(int first, int width) const {
    return first + (activation.interleaved ? quant::kRunLength : width);
  }

  // load(i) gives the RunPair of the share's run i.
  template <typename Load>
  TURNOUT_HOST_DEVICE void activate_block(const Share& share, Load&& load) const {
    RunPair inputs[kRuns] = {};
    quant::Pairs results[kRuns];
    for (int i = 0; i < kRuns; ++i) {
      if (share.has(i)) inputs[i] = load(i);
      if (activation.interleaved) inputs[i] = inputs[i].deinterleaved();
      results[i] = activate_run(inputs[i]);
    }
    store_out(share, results);
    if (preactivation) keep(share, inputs);
  }

  TURNOUT_HOST_DEVICE KeptShare load_kept(const Share& share) const {
    KeptShare kept{};
    for (int i = 0; i < kRuns && share.has(i); ++i) {
      const uint8_t* gates = quant::code_at(preactivation, share.row, share.column(i));
      kept.gates[i] = quant::load_aligned<quant::Words<16>>(gates);
      kept.gate_scale = *quant::scale_behind(preactivation, share.row, share.block);
      if (!activation.gated) continue;
      kept.ups[i] = quant::load_aligned<quant::Words<16>>(gates + share.width);
      kept.up_scale = *quant::scale_behind(preactivation, share.row, blocks(share) + share.block);
    }
    return kept;
  }

  // load(i) gives the share's run i of G. `grads` is left with the gradient before it is quantized.
  template <typename Load>
  TURNOUT_HOST_DEVICE void differentiate_block(const Share& share, const KeptShare& kept, float row_weight,
                                               Load&& load, RunPair (&grads)[kRuns]) const {
    quant::Pairs weighted[kRuns];
    float dot = 0;
    for (int i = 0; i < kRuns; ++i) {
      const quant::Pairs given = share.has(i) ? load(i) : quant::Pairs{};
      dot += differentiate_run(given, kept, i, row_weight, grads[i], weighted[i]);
      if (activation.interleaved) grads[i] = grads[i].interleaved();
    }
    if (out) store_out(share, weighted);
    store_gradient(share, grads);
    if (dots == nullptr) return;
    dot = quant::team_sum(dot);
    if (share.first_run == 0 && share.has(0)) dots[int64_t{share.row} * blocks(share) + share.block] = dot;
  }

 private:
  static_assert(kDotColumns == quant::kTileSide && kScaleBlock == quant::kTileSide);

  TURNOUT_HOST_DEVICE static int blocks(const Share& share) {
    return quant::pieces(share.width, kScaleBlock);
  }

  TURNOUT_HOST_DEVICE quant::Pairs activate_run(const RunPair& inputs) const {
    quant::Pairs results;
    dispatch_activation(activation, [&]<Curve kCurve, bool kPlain>() {
      TURNOUT_UNROLL
      for (int j = 0; j < 8; ++j) {
        const uint32_t gates = inputs.first.words[j];
        const uint32_t ups = inputs.second.words[j];
        results.words[j] = quant::round_pair<BFloat16>(
            activate<kCurve, kPlain>(activation, quant::low_of(gates), quant::low_of(ups)).value,
            activate<kCurve, kPlain>(activation, quant::high_of(gates), quant::high_of(ups)).value);
      }
    });
    return results;
  }

  // Returns the run's share of the row's dot product.
  TURNOUT_HOST_DEVICE float differentiate_run(const quant::Pairs& given, const KeptShare& kept, int index,
                                              float row_weight, RunPair& grads,
                                              quant::Pairs& weighted) const {
    float dot = 0;
    dispatch_activation(activation, [&]<Curve kCurve, bool kPlain>() {
      TURNOUT_UNROLL
      for (int j = 0; j < 8; ++j) {
        float gates[2];
        float ups[2];
        quant::decode_e3m4(kept.gates[index], j, kept.gate_scale, gates);
        quant::decode_e3m4(kept.ups[index], j, kept.up_scale, ups);
        const Activated x = activate<kCurve, kPlain>(activation, gates[0], ups[0]);
        const Activated y = activate<kCurve, kPlain>(activation, gates[1], ups[1]);
        const float low = quant::low_of(given.words[j]);
        const float high = quant::high_of(given.words[j]);
        dot = dot + low * x.value + high * y.value;
        const auto gradient = [&](float of_x, float of_y) {
          return quant::round_pair<BFloat16>(row_weight * low * of_x, row_weight * high * of_y);
        };
        grads.first.words[j] = gradient(x.by_gate, y.by_gate);
        grads.second.words[j] = gradient(x.by_up, y.by_up);
        weighted.words[j] = quant::round_pair<BFloat16>(row_weight * x.value, row_weight * y.value);
      }
    });
    return dot;
  }

  TURNOUT_HOST_DEVICE static void store_fp8(const Matrix& to, int row, int column, const quant::Pairs& run,
                                            uint32_t amax) {
    const quant::PowerScale scale = quant::fp8_power_scale(amax, to.dtype);
    quant::store_aligned(quant::code_at(to, row, column),
                         quant::encode_pairs(run, scale.multiplier, to.dtype));
    if (column % kScaleBlock == 0) *quant::scale_behind(to, row, column / kScaleBlock) = scale.stored;
  }

  TURNOUT_HOST_DEVICE void store_out(const Share& share, const quant::Pairs (&runs)[kRuns]) const {
    uint32_t amax = 0;
    for (int i = 0; i < kRuns && share.has(i); ++i) amax = max_of(amax, quant::amax_of(runs[i]));
    amax = quant::team_amaxes(amax);
    for (int i = 0; i < kRuns && share.has(i); ++i) store_fp8(out, share.row, share.column(i), runs[i], amax);
  }

  // Of the two blocks that the team's runs make, in the halves of a word. Alternating values fill the first
  // block with the first four RunPairs.
  TURNOUT_HOST_DEVICE static uint32_t two_amaxes(const Share& share, const RunPair (&runs)[kRuns],
                                                 bool alternate) {
    uint32_t amaxes = 0;
    for (int i = 0; i < kRuns && share.has(i); ++i) {
      const uint32_t first = quant::amax_of(runs[i].first);
      const uint32_t second = quant::amax_of(runs[i].second);
      amaxes = quant::larger_magnitudes(
          amaxes, alternate ? max_of(first, second) << (share.run(i) / 4 * 16) : first | second << 16);
    }
    return quant::team_amaxes(amaxes);
  }

  // Returns the amaxes of what is in range, and saturates the rest there. That changes nothing in a block
  // that is all in range, so a row's bits do not depend on the other teams' rows.
  TURNOUT_HOST_DEVICE uint32_t narrow(const Share& share, RunPair (&runs)[kRuns], uint32_t amaxes) const {
    RunPair counted[kRuns];
    for (int i = 0; i < kRuns; ++i) {
      TURNOUT_UNROLL
      for (int j = 0; j < 8; ++j) {
        counted[i].first.words[j] = range.of_gates(runs[i].first.words[j]);
        counted[i].second.words[j] = range.of_ups(runs[i].second.words[j], runs[i].first.words[j]);
      }
    }
    // Times zero, an amax that is not finite gives NaN, and so it still spoils its scale.
    amaxes = quant::larger_magnitudes(two_amaxes(share, counted, false), quant::pair_product(amaxes, 0));
    for (RunPair& run : runs) {
      TURNOUT_UNROLL
      for (int j = 0; j < 8; ++j) {
        run.first.words[j] = quant::saturate_pair(run.first.words[j], quant::lows_of(amaxes, amaxes));
        run.second.words[j] = quant::saturate_pair(run.second.words[j], quant::highs_of(amaxes, amaxes));
      }
    }
    return amaxes;
  }

  TURNOUT_HOST_DEVICE void keep(const Share& share, RunPair (&runs)[kRuns]) const {
    uint32_t own[2][kRuns] = {};
    for (int i = 0; i < kRuns && share.has(i); ++i) {
      own[0][i] = quant::amaxes_of(runs[i].first);
      own[1][i] = quant::amaxes_of(runs[i].second);
    }
    uint32_t amaxes = two_amaxes(share, runs, false);
    if (quant::in_any_team(quant::larger_magnitudes(amaxes, range.ordinary) != range.ordinary))
      amaxes = narrow(share, runs, amaxes);
    const auto store = [&](int half) {
      const uint32_t amax = amaxes >> (16 * half) & 0xFFFFU;
      bool peaked = false;
      for (const uint32_t halves : own[half]) peaked |= quant::shows_peak(halves, amax);
      peaked = quant::in_own_team(peaked);
      const quant::PowerScale scale = quant::e3m4_scale(amax, peaked);
      for (int i = 0; i < kRuns && share.has(i); ++i) {
        quant::store_aligned(
            quant::code_at(preactivation, share.row, half * share.width + share.column(i)),
            quant::encode_e3m4(half == 0 ? runs[i].first : runs[i].second, scale.multiplier, peaked));
        if (share.run(i) == 0)
          *quant::scale_behind(preactivation, share.row, half * blocks(share) + share.block) = scale.stored;
      }
    };
    store(0);
    if (activation.gated) store(1);
  }

  TURNOUT_HOST_DEVICE void store_gradient(const Share& share, const RunPair (&runs)[kRuns]) const {
    const Matrix& to = grad_preactivation;
    const bool alternate = activation.interleaved;
    const bool quantizes = to.dtype != DType::kBFloat16;
    const uint32_t amaxes = quantizes ? two_amaxes(share, runs, alternate) : 0;
    for (int i = 0; i < kRuns && share.has(i); ++i) {
      const auto store = [&](int column, const quant::Pairs& run, int half) {
        if (!quantizes) return quant::store_aligned(to.at<BFloat16>(share.row, column), run);
        store_fp8(to, share.row, column, run,
                  amaxes >> (16 * (alternate ? share.run(i) / 4 : half)) & 0xFFFFU);
      };
      const int column = first_column(share, i);
      store(column, runs[i].first, 0);
      if (activation.gated) store(second_column(column, share.width), runs[i].second, 1);
    }
  }
};

}  // namespace turnout::gemm
