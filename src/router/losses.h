// The losses, their gradients and the bias update, as tasks over rows (see rows.h).
#pragma once

#include <cstdint>

#include "router/gradients.h"

namespace turnout::router {

// The N that a loss is divided by.
struct TokenTotal {
  DeviceScalar of_all;
  const int64_t* by_sequence = nullptr;  // takes its place

  TURNOUT_HOST_DEVICE float inverse(int64_t sequence) const {
    const int64_t total = by_sequence != nullptr ? by_sequence[sequence] : of_all.load();
    return fast_reciprocal(static_cast<float>(max_of<int64_t>(total, 1)));
  }
};

// The loss is the sum of factor(sequence) * counts[sequence, e] * probability[t, e].
struct Balance {
  Rows counts;
  TokenTotal tokens;
  float coeff;  // all that does not depend on N

  TURNOUT_HOST_DEVICE float factor(int64_t sequence) const {
    const float inverse = tokens.inverse(sequence);
    return coeff * inverse * inverse;
  }
};

TURNOUT_HOST_DEVICE float load_or_one(const Matrix& scalar) { return scalar ? scalar.load_float(0) : 1.0F; }

// What the losses on logits share.
struct MaskedLogits {
  Rows logits;
  Matrix mask;

  TURNOUT_HOST_DEVICE int64_t rows() const { return logits.rows; }
  int lanes() const { return lanes_for_row(logits); }
};

struct BalanceLoss : MaskedLogits {
  Curve curve;
  int64_t sequence_length;
  Balance balance;

  TURNOUT_HOST_DEVICE int64_t sequence_of(int64_t token) const {
    return token < sequence_length ? 0 : token / sequence_length;
  }

  template <typename Team>
  TURNOUT_HOST_DEVICE float operator()(const Team& team, int64_t token, bool /*live*/) const {
    const int64_t sequence = sequence_of(token);
    const auto counts = [&](int col) { return balance.counts.load_counts(sequence, col); };
    const float sum = weighted_shares(team, logits, token, scores_of_row(team, curve, logits, token), counts);
    return team.lane == 0 && is_real(mask, token) ? balance.factor(sequence) * sum : 0.0F;
  }
};

struct BalanceGradient : BalanceLoss {
  Matrix grad_loss;
  Rows grad_logits;

  template <typename Team>
  TURNOUT_HOST_DEVICE void operator()(const Team& team, int64_t token, bool live) const {
    const int64_t sequence = sequence_of(token);
    const auto counts = [&](int col) { return balance.counts.load_counts(sequence, col); };
    store_shares_gradient(team, curve, logits, token, live, is_real(mask, token),
                          load_or_one(grad_loss) * balance.factor(sequence), counts, grad_logits);
  }
};

// A task over a matrix whose columns are sequences side by side. Its "row" is a strip: one quad of every
// `levels`-th row of the matrix.
struct ColumnStrips {
  static constexpr int kBatch = 8;  // loads in flight for each thread
  Rows first_sequence;
  Balance balance;
  int64_t sequence_bytes;
  uint32_t quads;  // of a sequence
  uint32_t sequences;
  uint32_t levels;

  ColumnStrips(const Matrix& matrix, const Balance& weights)
      : first_sequence(matrix.columns(0, weights.counts.cols)),
        balance(weights),
        sequence_bytes(weights.counts.cols * matrix.col_stride * size_of(matrix.dtype)),
        quads(ceil_div(first_sequence.width(), kQuad)),
        sequences(weights.counts.rows),
        levels(count_levels(matrix.rows, max_of<int64_t>(int64_t{quads} * sequences, 1))) {}

  // One block of the GPU takes a small matrix alone, which saves the launch that adds up the blocks.
  static uint32_t count_levels(int64_t rows, int64_t columns) {
    constexpr int64_t kBlock = 1024;
    const bool small = rows * columns <= kBlock * 3 * kBatch;
    return min_of(ceil_div<int64_t>(rows, small ? 1 : kBatch),
                  max_of<int64_t>((small ? kBlock : 128 * kBlock) / columns, 1));
  }

  struct Strip {
    Rows matrix;
    uint32_t sequence;
    uint32_t level;
    int col;
  };

  TURNOUT_HOST_DEVICE int64_t rows() const { return int64_t{levels} * sequences * quads; }

  TURNOUT_HOST_DEVICE Strip strip(uint32_t index) const {
    const uint32_t run = index / quads;
    Strip strip{first_sequence, run % sequences, run / sequences, static_cast<int>(index % quads) * kQuad};
    strip.matrix.data = static_cast<char*>(first_sequence.data) + strip.sequence * sequence_bytes;
    return strip;
  }
};

template <typename T>
struct DenseBalanceLoss : ColumnStrips {
  using ColumnStrips::ColumnStrips;

  template <typename Team>
  TURNOUT_HOST_DEVICE float operator()(const Team& /*team*/, int64_t index, bool /*live*/) const {
    Strip own = strip(static_cast<uint32_t>(index));
    if (!own.matrix.whole_quads) return weigh<1>(own);
    own.matrix.whole_quads = true;
    return weigh<kBatch>(own);
  }

  template <int kLoads>
  TURNOUT_HOST_DEVICE float weigh(const Strip& own) const {
    Quad<T> batch[kLoads];  // NOLINT(modernize-avoid-c-arrays): std::array is not device code
    int64_t row = own.level;
    const auto request = [&] {
      for (Quad<T>& quad : batch) {
        quad = row < own.matrix.rows ? own.matrix.template load_as<T>(row, own.col) : Quad<T>{};
        row += levels;
      }
    };
    request();
    const Quad<float> counts = balance.counts.load_counts(own.sequence, own.col);
    const float factor = balance.factor(own.sequence);
    float sum = 0.0F;
    TURNOUT_ROLLED
    for (;; request()) {
      for (int i = 0; i < kQuad; ++i) {
        float column = 0.0F;
        for (const Quad<T>& quad : batch) column += to_float(quad[i]);
        sum += counts[i] * column;
      }
      if (row >= own.matrix.rows) return factor * sum;
    }
  }
};

struct DenseBalanceGradient : ColumnStrips {
  Matrix grad_loss;

  template <typename Team>
  TURNOUT_HOST_DEVICE void operator()(const Team& /*team*/, int64_t index, bool live) const {
    if (!live) return;
    const auto [matrix, sequence, level, col] = strip(static_cast<uint32_t>(index));
    const float factor = load_or_one(grad_loss) * balance.factor(sequence);
    Quad<float> values = balance.counts.load_counts(sequence, col);
    for (float& value : values.values) value *= factor;
    TURNOUT_ROLLED
    for (int64_t row = level; row < matrix.rows; row += levels) matrix.store(row, col, values);
  }
};

struct ZLoss : MaskedLogits {
  TokenTotal tokens;
  float coeff;

  TURNOUT_HOST_DEVICE static float logsumexp(const Scores& softmax) {
    return softmax.shift - std::log(softmax.inverse_total);
  }

  template <typename Team>
  TURNOUT_HOST_DEVICE float operator()(const Team& team, int64_t token, bool /*live*/) const {
    const float z = logsumexp(scores_of_row(team, Curve::kExp, logits, token));
    return team.lane == 0 && is_real(mask, token) ? coeff * tokens.inverse(0) * z * z : 0.0F;
  }
};

struct ZGradient : ZLoss {
  Matrix grad_loss;
  Rows grad_logits;

  template <typename Team>
  TURNOUT_HOST_DEVICE void operator()(const Team& team, int64_t token, bool live) const {
    const Scores softmax = scores_of_row(team, Curve::kExp, logits, token);
    if (!live) return;
    const bool real = is_real(mask, token);
    const float factor = 2.0F * load_or_one(grad_loss) * coeff * tokens.inverse(0) * logsumexp(softmax);
    map_row(team, logits, grad_logits, token,
            [&](float x) { return real ? factor * softmax.share(x) : 0.0F; });
  }
};

struct BiasUpdate {
  Matrix bias;
  Matrix counts;
  float rate;
  Matrix out;

  TURNOUT_HOST_DEVICE int64_t rows() const { return bias.rows; }
  int lanes() const { return static_cast<int>(bias.cols); }

  // In float64, which holds any real count exactly.
  TURNOUT_HOST_DEVICE double count(int64_t row, int64_t expert) const {
    if (counts.dtype == DType::kInt16) return *counts.at<int16_t>(row, expert);
    if (counts.dtype == DType::kFloat64) return *counts.at<double>(row, expert);
    if (counts.dtype != DType::kInt32 && counts.dtype != DType::kInt64) return counts.load_float(row, expert);
    return static_cast<double>(counts.load_index(row, expert));
  }

  template <typename Team>
  TURNOUT_HOST_DEVICE void operator()(const Team& team, int64_t row, bool live) const {
    double total = 0;
    TURNOUT_ROLLED
    for (int64_t expert = team.lane; expert < bias.cols; expert += team.width) total += count(row, expert);
    total = team.sum(total);
    TURNOUT_ROLLED
    for (int64_t expert = team.lane; live && expert < bias.cols; expert += team.width) {
      const double load = count(row, expert) * static_cast<double>(bias.cols);
      const auto sign = static_cast<float>(int{load < total} - int{load > total});
      out.store_float(row, expert, bias.load_float(row, expert) + rate * sign);
    }
  }
};

}  // namespace turnout::router
