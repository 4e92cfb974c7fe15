// Makes a dgrad's pairs of weights from a word of codes and the words of a TermTable.
#pragma once

#include "gemm/sm90/large_packed/dgrad_scales.cuh"

namespace turnout::gemm::sm90::large_packed {

// 8-bit codes, where a word has two columns of two lines. With kScalesLines each line has a float32 scale,
// which the accumulators cannot take, so a weight is rounded under it.
template <typename T, bool kE5m2, bool kScalesLines>
struct ByteCodec : packed::Sizes<8> {
  using Value = T;
  using Codec = packed::Codec<quant::Family::kMxFp8, T>;
  static constexpr bool kRunsInPairs = !kE5m2;
  static constexpr bool kHasFactors = !kScalesLines;
  static constexpr bool kHasSecondLayer = kScalesLines || Codec::kHasSecond;
  static constexpr bool kMayBeUnusual = false;

  // Without any scale.
  __device__ __forceinline__ static uint32_t convert(uint32_t word, int column) {
    if (!Codec::kBFloat16) return halves(__byte_perm(word, 0, 0x3120), column);
    return __byte_perm(__float_as_uint(value(word, 0, column)), __float_as_uint(value(word, 1, column)),
                       0x7632);
  }

  // `first` and `second` are from the table's two layers.
  template <bool kMend>
  __device__ __forceinline__ static uint32_t dequantize(uint32_t word, int column, uint32_t first,
                                                        uint32_t second) {
    if constexpr (kScalesLines) {
      return cuda::pack_pair<T>(value(word, 0, column) * __uint_as_float(first),
                                value(word, 1, column) * __uint_as_float(second));
    } else {
      const uint32_t pair = Codec::multiply(convert(word, column), first);
      return Codec::kHasSecond ? Codec::multiply(pair, second) : pair;
    }
  }

 private:
  __device__ __forceinline__ static uint32_t halves(uint32_t word, int i) {
    return kE5m2 ? __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424) : ptx::float16_of_e4m3(word, i == 1);
  }
  __device__ __forceinline__ static float value(uint32_t word, int line, int column) {
    const float2 values = cuda::unpack_pair<Float16>(halves(word, line));
    return column == 0 ? values.x : values.y;
  }
};

// 4-bit codes, where a word has four columns of two lines. NVFP4's take MXFP4's codec.
template <typename Codec>
struct NibbleCodec : packed::Sizes<4> {
  using Value = Codec::Value;
  static constexpr bool kRunsInPairs = false;
  static constexpr bool kHasFactors = !Codec::kHasOffset;
  static constexpr bool kHasSecondLayer = Codec::kHasOffset;
  static constexpr bool kMayBeUnusual = Codec::kMayBeUnusual;

  template <bool kMend>
  __device__ __forceinline__ static uint32_t dequantize(uint32_t word, int column, uint32_t first,
                                                        uint32_t second) {
    packed::Terms terms{first, second, second};
    if constexpr (Codec::kHasOffset && Codec::kHasSecond) {
      terms.second &= ~TermTable::kZeroPointBits;
      terms.offset = ptx::select_bits(TermTable::kZeroPointBits, second, Codec::terms_of({}, {}, 0).offset);
    }
    const uint32_t pair = Codec::dequantize(word, column, terms);
    return kMend ? Codec::mend(pair, word, column, terms, {}) : pair;
  }
};

}  // namespace turnout::gemm::sm90::large_packed
