// Every instruction set's loops over 4-bit codes that this processor can run, on buffers of exact size.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "gemm/cpu/nibbles.h"
#include "gemm/cpu/streaming.h"

namespace turnout::gemm::cpu {
namespace {

void check_loops(const NibbleLoops& loops, quant::Family family, bool swizzled, Range lines, Range depth) {
  std::mt19937 random(1);
  // Products of bfloat16 values are exact, so it does not matter which of them the compiler fuses.
  const auto draw = [&] { return round_to<BFloat16>(std::normal_distribution<float>()(random)); };
  std::vector<NibbleValues> table(1);
  for (auto& values : table[0]) {
    for (int code = 0; code < 16; ++code) values[code] = code < 8 ? draw() : -values[code - 8];
  }
  const auto rows = static_cast<int>(lines.end());
  const auto cols = static_cast<int>(depth.end());
  const int block = quant::block_length(family);
  const quant::ScaleGrid grid = quant::scale_grid({family}, false, rows, cols);
  const int64_t pitch = (cols + 1) / 2;
  std::vector<uint8_t> codes(rows * pitch);
  std::vector<uint8_t> scales(swizzled ? grid.size() : int64_t{rows} * grid.inner);
  for (uint8_t& byte : codes) byte = random();
  for (uint8_t& byte : scales) byte = random();
  const quant::PartCopy part{codes.data(), pitch, rows, 0, scales.data(), grid, grid.inner, 1, swizzled};
  const Nibbles w{part, block, table.data(), lines, depth};

  std::vector<float> want;
  for (auto line = static_cast<int>(lines.begin); line < rows; ++line) {
    for (auto i = static_cast<int>(depth.begin); i < cols; ++i) {
      const int code = codes[line * pitch + i / 2] >> (i % 2 * 4) & 15;
      want.push_back(table[0][scales[part.scale_index(line, i / block)]][code]);
    }
  }
  std::vector<float> got(want.size());
  const Matrix values = Matrix::packed(got.data(), DType::kFloat32, lines.size, depth.size);
  loops.dequantize(w, values);
  ASSERT_EQ(got, want);
  if (loops.add_dot_products == nullptr || depth.size % block != 0) return;

  std::vector<float> row(depth.size);
  for (float& value : row) value = draw();
  std::vector<float> sums(lines.size, 3.0F);
  std::vector<float> streamed = sums;
  loops.add_dot_products(row.data(), w, sums.data());
  stream_multiply(Matrix::packed(row.data(), DType::kFloat32, 1, depth.size), values.transposed(),
                  Matrix::packed(streamed.data(), DType::kFloat32, 1, lines.size));
  EXPECT_EQ(sums, streamed);
}

TEST(Nibbles, EveryLoopGivesTheBitsOfDequantizingFirst) {
  for (const NibbleLoops& loops : nibble_loops()) {
    for (const quant::Family family : {quant::Family::kMxFp4, quant::Family::kNvFp4}) {
      for (const bool swizzled : {false, true}) {
        for (const Range lines : {Range{0, 1}, Range{0, 8}, Range{123, 11}}) {
          for (const Range depth : {Range{0, 1}, Range{0, 48}, Range{0, 77}, Range{128, 352}})
            check_loops(loops, family, swizzled, lines, depth);
        }
      }
    }
  }
}

}  // namespace
}  // namespace turnout::gemm::cpu
