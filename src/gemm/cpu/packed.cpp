#include "gemm/cpu/packed.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "gemm/cpu/avx512.h"
#include "gemm/cpu/packed_loops.h"
#include "gemm/cpu/streaming.h"
#include "quant/decoder.h"

namespace turnout::gemm::cpu {
namespace {

using quant::Decoder;
using quant::Family;
using quant::QuantizedTensor;

// Up to here, dequantizing codes again for each row is faster than storing their values.
constexpr int64_t kMaxRowsInRegisters = 2;
// Lines that are dequantized at a time: for the streaming loop, which finds them in the first-level cache,
// and for the AVX-512 kernel.
constexpr int64_t kStreamedLines = 8;
constexpr int64_t kPanelLines = 64;

// Consecutive lines of one weight, which share NVFP4's number or FP8's scale for the whole part.
struct Stretch {
  const QuantizedTensor* tensor;
  quant::Part part;
  Range lines;
};

// The stretches that make up `cols` of p. The up weight of a pair follows the gate.
std::vector<Stretch> stretches_of(const Problem& product, int32_t group, Range cols) {
  std::vector<Stretch> stretches;
  const int rows = product.b.quantized->rows;
  for (int64_t col = cols.begin; col < cols.end(); col += stretches.back().lines.size) {
    const QuantizedTensor* tensor = (col < rows ? product.b : product.second.b).quantized;
    const int64_t run = rows / max_of<int64_t>(tensor->row.global.cols, 1);
    stretches.push_back(
        {tensor, {.index = group, .rows = rows}, {col % rows, min_of(run - col % run, cols.end() - col)}});
  }
  return stretches;
}

// The columns of p that a tile needs, as runs that lie side by side in its accumulators.
std::vector<Range> columns_of(const Problem& product, Range cols) {
  const int64_t width = product.output_width();
  if (!product.multiplies_pairs()) return {cols};
  if (product.epilogue.activation.interleaved || cols.size == width) return {{2 * cols.begin, 2 * cols.size}};
  return {cols, {width + cols.begin, cols.size}};
}

template <typename T>
TURNOUT_CPU_CLONES void scale_and_round(const float* values, float scale, int64_t count, float* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = round_to<T>(rounded_product(values[i], scale));
}

// One tile's products with weights of one family.
template <Family kFamily>
class PackedTile {
 public:
  PackedTile(const Problem& product, const Tile& tile)
      : product_(product),
        tile_(tile),
        scales_steps_(product.a.dtype() == DType::kBFloat16 &&
                      product.b.quantized->format.has_float_blocks()),
        exact_(product.a.dtype() == DType::kBFloat16 && !scales_steps_),
        dtype_(scales_steps_ ? DType::kFloat32 : product.a.dtype()) {}

  void multiply(const Matrix& accumulators) const {
    thread_local Buffer buffer;
    fill_zero(accumulators);
    for (const Range depth : split({0, product_.a.matrix().cols}, kMaxDepth, kDotColumns)) {
      const Matrix a = float_rows(sorted_rows(product_, product_.a), tile_.rows, depth, buffer);
      for_each_run(accumulators, [&](Range cols, const Matrix& c) { add_product(a, cols, depth, c); });
    }
    if (!exact_ || (kFamily != Family::kFp8 && kFamily != Family::kNvFp4)) return;
    for_each_run(accumulators, [&](Range cols, const Matrix& c) {
      for_each_stretch(cols, c, [](const Stretch& w, const Matrix& own) {
        thread_local std::vector<float> factors;
        const auto factor_of = [&](int64_t line) {
          return quant::float_scale(*w.tensor, w.part, false, static_cast<int>(w.lines.begin + line), 0);
        };
        factors.assign(own.cols, factor_of(0));
        if (w.tensor->format.blocking == quant::Blocking::kRow) {
          for (int64_t i = 1; i < own.cols; ++i) factors[i] = factor_of(i);
        }
        for (int64_t row = 0; row < own.rows; ++row) scale_row(factors.data(), own.cols, own.at<float>(row));
      });
    });
  }

 private:
  // Each calls its body with the columns of `c` that go with a run or a stretch.
  template <typename Body>
  void for_each_run(const Matrix& c, Body body) const {
    int64_t col = 0;
    for (const Range cols : columns_of(product_, tile_.cols)) {
      body(cols, c.columns(col, cols.size));
      col += cols.size;
    }
  }

  template <typename Body>
  void for_each_stretch(Range cols, const Matrix& c, Body body) const {
    int64_t col = 0;
    for (const Stretch& w : stretches_of(product_, tile_.span.group, cols)) {
      body(w, c.columns(col, w.lines.size));
      col += w.lines.size;
    }
  }

  void add_product(const Matrix& a, Range cols, Range depth, const Matrix& c) const {
    thread_local Buffer buffer;
    if (!scales_steps_ && a.rows > kMaxStreamedRows && !product_.batch_invariant) {
      const Matrix values = buffer.matrix(cols.size, depth.size).transposed();
      for_each_stretch(cols, values,
                       [&](const Stretch& w, const Matrix& own) { dequantize(w, depth, own.transposed()); });
      return multiply_floats(a, values, c, depth.begin > 0);
    }
    const bool streams = !scales_steps_ || streams_scaled_weights(product_, a.rows);
    for_each_stretch(cols, c, [&](const Stretch& w, const Matrix& own) {
      if (streams && add_in_registers(a, w, depth, own)) return;
      const int64_t step = streams ? kStreamedLines : kPanelLines;
      for (int64_t first = 0; first < w.lines.size; first += step) {
        const Matrix values = buffer.matrix(min_of(step, w.lines.size - first), depth.size);
        const Matrix sums = own.columns(first, values.rows);
        dequantize({w.tensor, w.part, {w.lines.begin + first, values.rows}}, depth, values);
        if (streams || !avx512_multiply(a, values.transposed(), sums, true))
          stream_multiply(a, values.transposed(), sums);
      }
    });
  }

  bool add_in_registers(const Matrix& a, const Stretch& w, Range depth, const Matrix& c) const {
    const auto add = packed_loops().front().add_dot_products;
    if (add == nullptr || a.rows > kMaxRowsInRegisters) return false;
    const PackedLines lines = lines_of(w, depth);
    if (!lines.has_whole_steps()) return false;
    for (int64_t row = 0; row < a.rows; ++row) add(a.at<float>(row), lines, c.at<float>(row));
    return true;
  }

  // Into [lines, depth].
  void dequantize(const Stretch& w, Range depth, const Matrix& to) const {
    packed_loops().front().dequantize(lines_of(w, depth), to);
  }

  // Valid until the thread's next call.
  PackedLines lines_of(const Stretch& w, Range depth) const {
    const QuantizedTensor& tensor = *w.tensor;
    const Decoder<kFamily> decoder(tensor, w.part, false, exact_);
    PackedLines lines{.format = tensor.format,
                      .part = decoder.source(),
                      .dtype = dtype_,
                      .exact = exact_,
                      .lines = w.lines,
                      .depth = depth};
    if constexpr (kFamily == Family::kInt4) {
      if (tensor.format.has_zero_points) lines.zero_points = tensor.zero_points[w.part.index];
    } else if constexpr (quant::element_bits(kFamily) == 4) {
      lines.fp4_values = fp4_values(w, decoder);
    } else if (exact_) {
      lines.dtype = DType::kFloat32;  // bfloat16 holds these values, so rounding would only take time
    }
    return lines;
  }

  // It keeps the values for as long as their rule stays the same.
  const Fp4Values* fp4_values(const Stretch& w, const Decoder<kFamily>& decoder) const {
    thread_local std::vector<Fp4Values> values;
    thread_local std::tuple<DType, quant::GlobalScale, uint32_t> known_rule;
    const auto line = static_cast<int>(w.lines.begin);
    const std::tuple rule{dtype_, w.tensor->row.global_kind, bit_cast<uint32_t>(decoder.global(line))};
    if (values.empty() || rule != known_rule) {
      constexpr float kCodes[]{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
      values.resize(1);
      dispatch_float(dtype_, [&]<typename T>() {
        for (uint32_t scale = 0; scale < values[0].size(); ++scale)
          scale_and_round<T>(kCodes, decoder.scale_from(scale, line), std::ssize(kCodes),
                             values[0][scale].data());
      });
      known_rule = rule;
    }
    return values.data();
  }

  const Problem& product_;
  const Tile& tile_;
  bool scales_steps_;  // float32 scales change along the sum, and the values are not rounded after them
  bool exact_;         // the values leave out any float32 scale, which is applied to the sums
  DType dtype_;        // what the values are rounded to
};

}  // namespace

bool can_multiply_packed(const Problem& product) {
  const Operand& a = product.a;
  const Operand& b = product.b;
  const bool has_plain_rows = a.quantized == nullptr && !a.scales && size_of(a.dtype()) > 1;
  return product.kind == Kind::kFprop && b.quantized != nullptr && b.transposed && !b.columnwise &&
         !b.scales && has_plain_rows && a.matrix().cols > 0 && product.groups.count > 0 &&
         product.next == nullptr && (!product.second.b || product.second.b.quantized != nullptr) &&
         !product.epilogue.accumulate && (product.only_stores() || product.activation_type() == a.dtype());
}

void multiply_packed(const Problem& product, const Tile& tile, const Matrix& accumulators) {
  quant::dispatch_family(product.b.quantized->format.family, [&]<Family kFamily>() {
    PackedTile<kFamily>(product, tile).multiply(accumulators);
  });
}

}  // namespace turnout::gemm::cpu
