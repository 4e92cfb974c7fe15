#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "core/narrow_floats.h"
#include "host_tensor.h"
#include "quant/random.h"

namespace turnout::quant {
namespace {

// By search among the magnitudes of all codes: ties go to the even code, and the last one takes all beyond
// it.
uint32_t nearest_code(const std::vector<double>& grid, float value) {
  uint32_t code = 0;
  for (; code + 1 < grid.size(); ++code) {
    const double middle = (grid[code] + grid[code + 1]) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) break;
  }
  return code;
}

std::vector<double> grid_of(int codes, int mantissa_bits, int bias) {
  std::vector<double> grid;
  for (int code = 0; code < codes; ++code) {
    const int exponent = code >> mantissa_bits;
    const int significand = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    grid.push_back(std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits));
  }
  return grid;
}

// Every bfloat16, which includes every tie, and the float32 on either side of it.
template <typename Encode, typename Decode>
void check_type(const std::vector<double>& grid, uint32_t sign_bit, Encode encode, Decode decode) {
  for (uint32_t high = 0; high < 0x10000; ++high) {
    for (const uint32_t bits : {(high << 16) - 1, high << 16, (high << 16) + 1}) {
      const auto value = bit_cast<float>(bits);
      const uint32_t sign = std::signbit(value) ? sign_bit : 0;
      ASSERT_EQ(encode(value), std::isnan(value) ? sign_bit - 1 : nearest_code(grid, value) | sign) << value;
    }
  }
  for (uint32_t code = 0; code < grid.size(); ++code) {
    EXPECT_EQ(decode(code), grid[code]);
    EXPECT_EQ(decode(code | sign_bit), -grid[code]);
  }
}

template <typename Fp8>
void check_fp8(const std::vector<double>& grid) {
  check_type(
      grid, 0x80, [](float value) { return encode_fp8<Fp8>(value); },
      [](uint32_t code) { return decode_fp8<Fp8>(code); });
}

TEST(NarrowFloats, E4M3) { check_fp8<E4M3>(grid_of(127, 3, 7)); }

TEST(NarrowFloats, E5M2) { check_fp8<E5M2>(grid_of(124, 2, 15)); }

float decode_e2m1(uint32_t code) {
  float low = 0;
  float high = 0;
  decode_e2m1_pair(code, 0, low, high);
  return low;
}

TEST(NarrowFloats, E2M1) {
  const auto encode = [](float value) {
    const float values[8] = {0, 0, 0, value};
    return encode_e2m1_word<false>(values, 1) >> 12;
  };
  check_type(grid_of(8, 1, 1), 8, encode, [](uint32_t code) { return decode_e2m1(code); });
}

TEST(NarrowFloats, E8M0) {
  for (int code = 0; code < 255; ++code) EXPECT_EQ(decode_e8m0(code), std::ldexp(1.0, code - 127));
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(NarrowFloats, StochasticRoundingIsUnbiasedOverAllRandomBytes) {
  for (int step = -7000; step <= 7000; step += 7) {
    const float values[8] = {static_cast<float>(step) / 1000};
    double sum = 0;
    for (uint64_t random = 0; random < 256; ++random) {
      sum += decode_e2m1(encode_e2m1_word<true>(values, 1, random));
    }
    const double gap = std::abs(step) < 2000 ? 0.5 : std::abs(step) < 4000 ? 1 : 2;
    ASSERT_NEAR(sum / 256, clamp(values[0], -6.0F, 6.0F), gap / 512);
  }
}

// The known answer that Philox's authors publish for a counter and key of zeros.
TEST(Quant, PhiloxIsTheStandardOne) {
  const Words<16> got = philox({}, 0);
  EXPECT_EQ(std::vector(got.words, got.words + 4),
            (std::vector<uint32_t>{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
}

class QuantApi : public testing::Test {
 protected:
  QuantApi() { std::iota(x.values.begin(), x.values.end(), 1.0F); }

  HostTensor<float> x{{2, 3}, std::vector<float>(6)};
  HostTensor<uint8_t> data{{2, 3}, std::vector<uint8_t>(6, 0xAB)};
  HostTensor<uint8_t> scale{{128, 4}, std::vector<uint8_t>(512, 0xAB)};
  turnout_quantized quantized{.struct_size = sizeof(turnout_quantized),
                              .rows = 2,
                              .cols = 3,
                              .row_data = data.view(),
                              .row_scale = scale.view()};
};

TEST_F(QuantApi, ATransposedTensorDecodesToItsTranspose) {
  ASSERT_EQ(call_with_workspace(turnout_quantize, {.x = x.view(), .out = &quantized}), TURNOUT_OK);
  EXPECT_EQ(scale.values[0], 120);
  EXPECT_EQ(scale.values[4], 121);
  HostTensor<float> out({3, 2}, std::vector<float>(6));
  quantized.transposed = 1;
  ASSERT_EQ(call_with_workspace(turnout_dequantize, {.quantized = &quantized, .out = out.view()}),
            TURNOUT_OK);
  EXPECT_EQ(out.values, (std::vector<float>{1, 4, 2, 5, 3, 6}));
}

TEST_F(QuantApi, ABadDescriptorIsRefusedBeforeAnythingIsWritten) {
  const auto expect_refusal = [&](const turnout_quantized* out, const char* message) {
    EXPECT_EQ(call_with_workspace(turnout_quantize, {.x = x.view(), .out = out}), TURNOUT_INVALID_VALUE);
    EXPECT_NE(std::string(turnout_last_error()).find(message), std::string::npos) << turnout_last_error();
    EXPECT_EQ(data.values[0], 0xAB);
  };
  const auto with = [&](auto member, auto value, const char* message) {
    turnout_quantized changed = quantized;
    changed.*member = value;
    expect_refusal(&changed, message);
  };
  expect_refusal(nullptr, "out must not be NULL");
  with(&turnout_quantized::struct_size, 0U, "out->struct_size must be");
  with(&turnout_quantized::format, static_cast<turnout_format>(7), "out: format must be a turnout_format");
  with(&turnout_quantized::block_cols, 16, "block must be 1x32 for mxfp8, got 0x16");
  with(&turnout_quantized::rows, -1, "rows must be between 0 and 2^30, got -1");
  with(&turnout_quantized::cols, 4, "row_data must have shape [2, 4], got [2, 3]");
  with(&turnout_quantized::num_parts, 2, "num_parts must be 0 for a whole tensor");
  with(&turnout_quantized::arrangement, TURNOUT_ARRANGEMENT_SPLITS, "offsets is required");
  with(&turnout_quantized::row_scale, nullptr, "row_scale is required");
  with(&turnout_quantized::row_amax, x.view(), "row_amax must be left out");
}

}  // namespace
}  // namespace turnout::quant
