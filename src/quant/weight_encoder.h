// Encodes the formats that are for weights, INT4 and FP8 with a scale for each row. A *block* is what shares
// a scale. It is read twice, for its range and for its codes, by one CPU thread or by a few lanes of a warp.
#pragma once

#include <cmath>
#include <cstdint>

#include "quant/encoder.h"

namespace turnout::quant {

TURNOUT_HOST_DEVICE int weight_block_length(const QuantizedTensor& tensor) {
  return tensor.format.blocking == Blocking::kRow ? tensor.cols : tensor.format.block();
}

TURNOUT_HOST_DEVICE int weight_blocks_in_row(const QuantizedTensor& tensor) {
  return scale_grid(tensor.format, false, tensor.rows, tensor.cols).inner;
}

TURNOUT_HOST_DEVICE int64_t count_weight_blocks(const QuantizedTensor& tensor) {
  return int64_t{tensor.parts} * tensor.rows * weight_blocks_in_row(tensor);
}

// Calls `body.operator()<kFamily, T>()`, where T is the type of the values.
template <typename Body>
void dispatch_weight_block(const QuantizeJob& job, Body&& body) {
  dispatch_float(job.x.first.dtype, [&]<typename T>() {
    if (job.out.format.family == Family::kInt4) return body.template operator()<Family::kInt4, T>();
    body.template operator()<Family::kFp8, T>();
  });
}

template <Family kFamily, typename T>
class WeightBlock {
 public:
  TURNOUT_HOST_DEVICE WeightBlock(const QuantizeJob& job, int64_t index) : job_(job) {
    const QuantizedTensor& out = job.out;
    const int64_t line = index / weight_blocks_in_row(out);
    block_ = static_cast<int>(index - line * weight_blocks_in_row(out));
    part_ = static_cast<int>(line / out.rows);
    row_ = static_cast<int>(line - int64_t{part_} * out.rows);
    const int first = block_ * weight_block_length(out);
    length_ = min_of(weight_block_length(out), out.cols - first);
    values_ = job.x.first.at<T>(row_, first) + part_ * job.x.stride;
    codes_ =
        out.row.codes.first.at<uint8_t>(row_, out.format.code_bytes(first)) + part_ * out.row.codes.stride;
  }

  // Takes the runs from `lane` on, `lanes` apart. `largest` gives the largest of the lanes' arguments.
  template <typename Largest>
  TURNOUT_HOST_DEVICE void encode(int lane, int lanes, Largest largest) const {
    if constexpr (kFamily == Family::kInt4) {
      encode_int4(lane, lanes, largest);
    } else {
      encode_fp8_row(lane, lanes, largest);
    }
  }

 private:
  static constexpr float kLargestCode = 15;

  // What lies past the block's end is zero.
  TURNOUT_HOST_DEVICE Run load(int first) const {
    constexpr int kLength = 16 / sizeof(T);
    const int64_t stride = job_.x.first.col_stride;
    const T* from = values_ + first * stride;
    Run run;
    if (stride != 1 || length_ - first < kRunLength || !is_aligned(from, 16)) {
      TURNOUT_UNROLL
      for (int i = 0; i < kRunLength; ++i)
        run.values[i] = first + i < length_ ? to_float(from[i * stride]) : 0;
      return run;
    }
    struct Piece {
      T values[kLength];
    };
    TURNOUT_UNROLL
    for (int start = 0; start < kRunLength; start += kLength) {
      const auto piece = bit_cast<Piece>(load_aligned<Words<16>>(from + start));
      TURNOUT_UNROLL
      for (int i = 0; i < kLength; ++i) run.values[start + i] = to_float(piece.values[i]);
    }
    return run;
  }

  TURNOUT_HOST_DEVICE void store(int first, const RunCodes<kFamily>& codes) const {
    const Format& format = job_.out.format;
    store_words(codes_ + format.code_bytes(first), codes, format.code_bytes(length_ - first));
  }

  template <typename Largest>
  TURNOUT_HOST_DEVICE void encode_fp8_row(int lane, int lanes, Largest largest) const {
    float amax = 0;
    for (int first = lane * kRunLength; first < length_; first += lanes * kRunLength)
      amax = max_of(amax, amax_of(load(first)));
    const BlockScale scale = float_block_scale(largest(amax), job_.out.format, job_.rounding);
    if (lane == 0) *job_.out.row.scales[part_].template at<float>(row_) = bit_cast<float>(scale.stored);
    for (int first = lane * kRunLength; first < length_; first += lanes * kRunLength)
      store(first, encode_fp8_run(load(first), scale.multiplier, job_.out.format.e5m2));
  }

  // The 15 steps span the block's values and zero, or without zero points as far on both sides of zero. INT4
  // has no code for an infinity or a NaN, so the block of one gets a NaN as its scale.
  template <typename Largest>
  TURNOUT_HOST_DEVICE void encode_int4(int lane, int lanes, Largest largest) const {
    const QuantizedTensor& out = job_.out;
    float above = 0;
    float below = 0;
    for (int first = lane * kRunLength; first < length_; first += lanes * kRunLength) {
      const Run run = load(first);
      above = max_of(above, amax_of_nans(run));
      TURNOUT_UNROLL
      for (const float value : run.values) {
        above = value > above ? value : above;
        below = -value > below ? -value : below;
      }
    }
    above = largest(above);
    below = largest(below);
    const float wanted = out.format.has_zero_points ? (above + below) / kLargestCode
                                                    : max_of(above, below) / (kLargestCode / 2);
    float scale = out.format.float16_scales ? round_to<Float16>(wanted) : round_to<BFloat16>(wanted);
    if (scale > FLT_MAX) scale = NAN;
    const bool has_steps = scale > 0;
    float zero = kMiddleCode;
    if (out.format.has_zero_points && has_steps) zero = min_of(rintf(below / scale), float{kLargestCode});
    if (lane == 0) {
      out.row.scales[part_].store_float(row_, block_, scale);
      if (out.format.has_zero_points)
        *out.zero_points[part_].template at<uint8_t>(row_, block_) = static_cast<uint8_t>(zero);
    }
    for (int first = lane * kRunLength; first < length_; first += lanes * kRunLength) {
      const Run run = load(first);
      RunCodes<kFamily> codes{};
      TURNOUT_UNROLL
      for (int i = 0; i < kRunLength; ++i) {
        const float code =
            has_steps ? clamp(rintf(run.values[i] / scale) + zero, 0.0F, float{kLargestCode}) : zero;
        if (first + i < length_) codes.words[i / 8] |= static_cast<uint32_t>(code) << (i % 8 * 4);
      }
      store(first, codes);
    }
  }

  const QuantizeJob& job_;
  const T* values_ = nullptr;
  uint8_t* codes_ = nullptr;
  int part_ = 0;
  int row_ = 0;
  int block_ = 0;
  int length_ = 0;
};

}  // namespace turnout::quant
