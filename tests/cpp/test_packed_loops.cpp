// Every instruction set's loops over packed weights that this processor can run, on buffers of exact size.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "gemm/cpu/packed_loops.h"
#include "gemm/cpu/streaming.h"
#include "quant/decoder.h"

namespace turnout::gemm::cpu {
namespace {

using quant::Blocking;
using quant::Family;

// A matrix with any codes, NaN included if asked for, and scales near 1.
class Weight {
 public:
  Weight(const quant::Format& format, bool swizzled, int rows, int cols, bool nans)
      : grid_(quant::scale_grid(format, false, rows, cols)),
        codes_(int64_t{rows} * format.code_bytes(cols)),
        scales_((swizzled ? grid_.size() : int64_t{grid_.outer} * grid_.inner) * format.scale_bytes()),
        zero_points_(int64_t{grid_.outer} * grid_.inner),
        table_(1) {
    std::mt19937 random(1);
    const bool is_fp8 = quant::element_bits(format.family) == 8;
    for (uint8_t& byte : codes_) byte = random() & (is_fp8 && !nans ? 0xBF : 0xFF);
    for (uint8_t& byte : zero_points_) byte = random() % 17;
    for (uint8_t& byte : scales_) byte = format.scale_bytes() == 1 ? 120 + random() % 7 : random();
    for (size_t last = format.scale_bytes() - 1; last > 0 && last < scales_.size();
         last += format.scale_bytes())
      scales_[last] = nans && last % 11 == 1 ? 0x7F : 0x3C + random() % 3;
    tensor_ = {.format = format, .swizzled = swizzled, .rows = rows, .cols = cols};
    tensor_.row.codes.first = Matrix::packed(codes_.data(), DType::kUInt8, rows, format.code_bytes(cols));
    tensor_.row.scales.first = {scales_.data(), grid_.outer, grid_.inner, 1, grid_.outer};
    tensor_.zero_points.first = Matrix::packed(zero_points_.data(), DType::kUInt8, grid_.outer, grid_.inner);
    constexpr float kE2M1[]{0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (uint32_t scale = 0; scale < 256; ++scale) {
      const float factor = format.family == Family::kNvFp4 ? decode_fp8<E4M3>(scale) : decode_e8m0(scale);
      for (int code = 0; code < 16; ++code)
        table_[0][scale][code] = kE2M1[code % 8] * (code < 8 ? factor : -factor);
    }
  }

  PackedLines lines(DType dtype, bool exact, Range lines, Range depth) const {
    return {tensor_.format,
            tensor_.part_copy(part(), false),
            tensor_.zero_points.first,
            table_.data(),
            dtype,
            exact,
            lines,
            depth};
  }

  // What dequantize gives.
  std::vector<float> values(const PackedLines& w) const {
    std::vector<float> values;
    quant::dispatch_family(w.format.family, [&]<Family kFamily>() {
      const quant::Decoder<kFamily> decoder(tensor_, part(), false, w.exact || kFamily == Family::kNvFp4);
      for (int64_t i = 0; i < w.lines.size * w.depth.size; ++i) {
        const auto element = static_cast<int>(w.depth.begin + i % w.depth.size);
        float eight[8];
        decoder.decode(static_cast<int>(w.lines.begin + i / w.depth.size), element / 8 * 8, eight);
        dispatch_float(w.dtype, [&]<typename T>() { values.push_back(round_to<T>(eight[element % 8])); });
      }
    });
    return values;
  }

 private:
  quant::Part part() const { return {.rows = tensor_.rows}; }

  quant::ScaleGrid grid_;
  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
  std::vector<uint8_t> zero_points_;
  std::vector<Fp4Values> table_;
  quant::QuantizedTensor tensor_;
};

void expect_same(const std::vector<float>& got, const std::vector<float>& want) {
  for (size_t i = 0; i < want.size(); ++i)
    ASSERT_TRUE(got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i])))
        << got[i] << " at " << i << ", not " << want[i];
}

void check_loops(const PackedLoops& loops, const PackedLines& w, const std::vector<float>& want) {
  std::vector<float> got(want.size());
  const Matrix values = Matrix::packed(got.data(), DType::kFloat32, w.lines.size, w.depth.size);
  loops.dequantize(w, values);
  expect_same(got, want);
  if (loops.add_dot_products == nullptr || !w.has_whole_steps()) return;

  // Products with powers of two are exact, so it does not matter which of them the compiler fuses.
  std::mt19937 random(2);
  std::vector<float> row(w.depth.size);
  for (float& value : row)
    value = std::ldexp(random() % 2 == 0 ? 1.0F : -1.0F, static_cast<int>(random() % 12));
  std::vector<float> sums(w.lines.size, 3.0F);
  std::vector<float> streamed = sums;
  loops.add_dot_products(row.data(), w, sums.data());
  stream_multiply(Matrix::packed(row.data(), DType::kFloat32, 1, w.depth.size), values.transposed(),
                  Matrix::packed(streamed.data(), DType::kFloat32, 1, w.lines.size));
  expect_same(sums, streamed);
}

void check_format(const quant::Format& format, bool swizzled, bool nans) {
  for (const Range lines : {Range{0, 1}, Range{123, 11}}) {
    for (const Range depth : {Range{0, 1}, Range{0, 48}, Range{0, 77}, Range{128, 352}}) {
      const Weight weight(format, swizzled, static_cast<int>(lines.end()), static_cast<int>(depth.end()),
                          nans);
      for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
        const PackedLines w = weight.lines(dtype, dtype == DType::kBFloat16, lines, depth);
        for (const PackedLoops& loops : packed_loops()) check_loops(loops, w, weight.values(w));
      }
    }
  }
}

TEST(PackedLoops, EachGivesTheBitsOfDequantizingFirst) {
  for (const quant::Format& format : std::initializer_list<quant::Format>{
           {Family::kMxFp4},
           {Family::kNvFp4},
           {Family::kMxFp8},
           {Family::kMxFp8, Blocking::kLine, true},
           {Family::kFp8, Blocking::kPart},
           {Family::kFp8, Blocking::kRow},
           {Family::kFp8, Blocking::kLine, true},
           {Family::kFp8, Blocking::kSquare},
           {.family = Family::kInt4, .block_shift = 5, .float16_scales = true, .has_zero_points = true},
           {.family = Family::kInt4, .block_shift = 6, .has_zero_points = true},
           {.family = Family::kInt4, .block_shift = 7, .float16_scales = true}}) {
    SCOPED_TRACE(static_cast<int>(format.family));
    check_format(format, false, false);
    check_format(format, format.scale_bytes() == 1, true);
  }
}

}  // namespace
}  // namespace turnout::gemm::cpu
