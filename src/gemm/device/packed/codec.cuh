// Dequantizes packed weights to pairs of the rows' 16-bit type, for the A fragments of mma.m16n8k16.
//
// A line of weights is cut into *pieces* of 16 bytes, and four of those are a *quad*. The order of the terms
// of a sum is free, so in an fprop each of four lanes dequantizes a whole piece, and the elements of x are
// taken in the same order. Every kernel keeps to that order, and so gives the same bits.
#pragma once

#include "cuda/packed.cuh"
#include "cuda/ptx/math.cuh"
#include "quant/decoder.h"

namespace turnout::gemm::packed {

using quant::Family;

inline constexpr int kPieceBytes = 16;
inline constexpr int kQuadBytes = 4 * kPieceBytes;
inline constexpr int kStepBytes = 2 * kQuadBytes;  // of each line, in the kernels for few rows
inline constexpr int kPiecesPerStep = kStepBytes / kPieceBytes;

template <int kWidth>
struct Sizes {
  static constexpr int kBits = kWidth;
  static constexpr int kPieceElements = 8 * kPieceBytes / kBits;
  static constexpr int kOctets = kPieceElements / 8;  // in a piece
  static constexpr int kQuadElements = 4 * kPieceElements;
  static constexpr int kStepElements = 2 * kQuadElements;
};

// What lies in memory for 32 elements.
struct StoredScales {
  uint32_t scale;       // NVFP4 has two, of a byte each
  uint32_t zero_point;  // INT4's
};

// What makes a pair of codes into a pair of weights. Each half belongs to one code.
struct Terms {
  uint32_t multiplier;
  uint32_t second;  // for what 16 bits cannot hold of a scale
  uint32_t offset;  // INT4's zero point
};

// A float32 scale is a power of two, which a weight takes exactly, times a mantissa, which it cannot take. So
// an accumulator holds its sum divided by the latest mantissa.
class Mantissa {
 public:
  // A scale below the normal range is its own power, and one that is not finite gives NaN.
  __device__ __forceinline__ static float power_of(uint32_t scale) {
    const uint32_t power = scale & quant::kExponentBits;
    return fmaf(__uint_as_float(scale), 0.0F, __uint_as_float(power == 0 ? scale : power));
  }

  // The accumulators may also keep the power of such a scale, under which a T holds every weight. That saves
  // a product for each pair of them, and changes no bit unless a sum is near the ends of float32's range.
  template <typename T>
  __device__ __forceinline__ static bool is_moderate(uint32_t scale) {
    constexpr uint32_t kBinadesBelowOne = std::is_same_v<T, BFloat16> ? 28 : 15;
    return scale - (kOne - (kBinadesBelowOne << 23)) < (kBinadesBelowOne + 4) << 23;
  }

  __device__ __forceinline__ float value() const { return value_ * __uint_as_float(power_); }

  // Returns what the accumulators are to be multiplied by, before terms with this scale are added.
  __device__ __forceinline__ float move_to(uint32_t scale, bool keeps_power = false) {
    const float last = value_;
    const uint32_t last_power = power_;
    const bool normal = (scale & quant::kExponentBits) != 0;
    value_ = normal ? __uint_as_float(ptx::select_bits(quant::kExponentBits, kOne, scale)) : 1.0F;
    power_ = keeps_power ? scale & quant::kExponentBits : kOne;
    return (last == value_ ? 1.0F : last * ptx::reciprocal(value_)) *
           __uint_as_float(last_power - power_ + kOne);
  }

 private:
  static constexpr uint32_t kOne = 0x3F800000U;

  float value_ = 1.0F;
  uint32_t power_ = kOne;
};

// Dequantizing E2M1 takes one product instead of two if it may leave the values this much too small. MXFP4's
// smallest is then bfloat16's.
template <typename T>
TURNOUT_HOST_DEVICE constexpr float shortfall(Family family) {
  if (family == Family::kNvFp4) return 0x1p8F;
  return family == Family::kMxFp4 && std::is_same_v<T, BFloat16> ? 0x1p5F : 1.0F;
}

// dequantize() is all that most weights need. Those that are *unusual* are mended afterwards: E5M2, and
// scales that a T does not hold. Mending leaves the others as they are.
//
// Beside bfloat16, INT4's float16 scales need kSplitsScales.
template <Family kFamilyOfCodes, typename T, bool kSplitsScales = std::is_same_v<T, BFloat16>>
struct Codec : Sizes<quant::element_bits(kFamilyOfCodes)> {
  using Value = T;
  static constexpr Family kFamily = kFamilyOfCodes;
  static constexpr bool kBFloat16 = std::is_same_v<T, BFloat16>;
  using Sizes = packed::Sizes<quant::element_bits(kFamily)>;
  using Sizes::kBits, Sizes::kOctets;
  static constexpr int kScalesPerPiece = kFamily == Family::kNvFp4 ? 2 : 1;
  static constexpr bool kHasMantissas = kFamily == Family::kFp8;
  static constexpr bool kHasOffset = kFamily == Family::kInt4;
  static constexpr bool kMayBeUnusual = kFamily != Family::kNvFp4 && kFamily != Family::kInt4;
  static constexpr bool kHasSecond =
      kFamily == Family::kMxFp4 || (kHasOffset ? kSplitsScales : kBits == 8 && !kBFloat16);
  static constexpr float kShortfall = shortfall<T>(kFamily);

  __device__ __forceinline__ static bool is_unusual(const StoredScales& stored, const quant::Format& format) {
    if constexpr (!kMayBeUnusual) return false;
    if constexpr (kFamily == Family::kMxFp4) return stored.scale > kLargestShortScale;
    if constexpr (kBFloat16) return format.e5m2;
    const float power = power_of(stored);
    return format.e5m2 || (power != clamp_to_float16(power) && !(power < kNegligible));
  }

  __device__ __forceinline__ static bool has_zero_points(const quant::Format& format) {
    return format.has_zero_points;
  }

  // With both halves alike. `which` is 1 for the last 16 elements of NVFP4's 32.
  __device__ __forceinline__ static Terms terms_of(const StoredScales& stored, const quant::Format& format,
                                                   int which) {
    if constexpr (kFamily == Family::kNvFp4) {
      const float2 both = cuda::unpack_pair<Float16>(ptx::float16_of_e4m3(stored.scale));
      const float scale = which == 0 ? both.x : both.y;
      return {twice(scale * ((kBFloat16 ? 0x1p126F : 0x1p14F) / kShortfall))};
    } else if constexpr (kFamily == Family::kMxFp4) {
      const uint32_t small = min(stored.scale, kLargestShortScale);
      constexpr float kDone = 1 << (kLargestShortScale - 127);
      // Below 2^-28, every weight rounds to a float16 zero.
      return {
          kBFloat16 ? (small + 254 - kLargestShortScale) * 0x00800080U : (max(small, 98U) - 98) * 0x04000400U,
          twice(decode_e8m0(max(stored.scale, kLargestShortScale)) * (1 / kDone))};
    } else if constexpr (kFamily == Family::kInt4) {
      const uint32_t offset = stored.zero_point * 0x00010001U + kWholeBase;
      if (kBFloat16 && !kSplitsScales) return {stored.scale * 0x00010001U, 0, offset};
      const float scale = format.float16_scales ? to_float(Float16{static_cast<uint16_t>(stored.scale)})
                                                : __uint_as_float(stored.scale << 16);
      const uint32_t rounded = twice(scale);
      return {rounded, twice(scale - cuda::unpack_pair<T>(rounded).x), offset};
    } else if constexpr (kBFloat16) {
      return {twice(power_of(stored))};
    } else {
      const float power = power_of(stored);
      const float held = clamp_to_float16(power);
      return {twice(power < kNegligible ? 0.0F : held), twice(__fdividef(power, held))};
    }
  }

  // Pair i of a word: its elements (i, i + 4) of 4 bits, or (2i, 2i + 1) of 8.
  __device__ __forceinline__ static uint32_t dequantize(uint32_t word, int i, const Terms& terms) {
    if constexpr (kFamily == Family::kInt4) {
      const Pair whole = whole_pair(word, i, pair_of(terms.offset));
      if constexpr (!kSplitsScales) return multiply(bits_of(whole), terms.multiplier);
      // The product with the rest of a float16 scale is exact, so there is one rounding.
      return bits_of(__hfma2(whole, pair_of(terms.multiplier), __hmul2_rn(whole, pair_of(terms.second))));
    } else {
      return multiply(kBits == 4 ? e2m1_pair(word, i) : of_float16(ptx::float16_of_e4m3(word, i == 1)),
                      terms.multiplier);
    }
  }

  __device__ __forceinline__ static uint32_t mend(uint32_t pair, uint32_t word, int i, const Terms& terms,
                                                  const quant::Format& format) {
    if (kBits == 8 && format.e5m2)
      pair = multiply(of_float16(__byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424)), terms.multiplier);
    return kHasSecond && kMayBeUnusual ? multiply(pair, terms.second) : pair;
  }

  // The same two for the four pairs of an octet of a piece.
  template <bool kMend = false>
  __device__ __forceinline__ static void dequantize(const uint4& piece, int octet, const StoredScales& stored,
                                                    const quant::Format& format, uint32_t (&pairs)[4]) {
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
    const Terms terms = terms_of(stored, format, octet * kScalesPerPiece / kOctets);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words[kBits == 4 ? octet : 2 * octet + i / 2];
      const int pair = kBits == 4 ? i : i % 2;
      pairs[i] = kMend ? mend(pairs[i], word, pair, terms, format) : dequantize(word, pair, terms);
    }
  }
  // E4M3 without its scale.
  __device__ __forceinline__ static void convert(const uint4& piece, int octet, uint32_t (&pairs)[4]) {
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = of_float16(ptx::float16_of_e4m3(words[2 * octet + i / 2], i % 2 == 1));
  }
  __device__ __forceinline__ static void mend(const uint4& piece, int octet, StoredScales stored,
                                              const quant::Format& format, uint32_t (&pairs)[4]) {
    asm volatile("" : "+r"(stored.scale));  // or the compiler would prepare to mend every piece
    dequantize<true>(piece, octet, stored, format, pairs);
  }

  __device__ __forceinline__ static uint32_t multiply(uint32_t a, uint32_t b) {
    return bits_of(__hmul2_rn(pair_of(a), pair_of(b)));
  }

 private:
  using Pair = std::conditional_t<kBFloat16, __nv_bfloat162, __half2>;
  using RawPair = std::conditional_t<kBFloat16, __nv_bfloat162_raw, __half2_raw>;

  // MXFP4's, up to which one product is enough: 64 or 2.
  static constexpr uint32_t kLargestShortScale = kBFloat16 ? 133 : 128;
  // Below this scale, every 8-bit weight rounds to a float16 zero.
  static constexpr float kNegligible = 0x1p-48F;
  // The power of two whose last bit counts 1.
  static constexpr uint32_t kWholeBase = kBFloat16 ? 0x43004300U : 0x64006400U;

  __device__ __forceinline__ static Pair pair_of(uint32_t bits) { return Pair(bit_cast<RawPair>(bits)); }
  __device__ __forceinline__ static uint32_t bits_of(Pair pair) {
    return bit_cast<uint32_t>(static_cast<RawPair>(pair));
  }
  __device__ __forceinline__ static uint32_t twice(float value) { return cuda::pack_pair<T>(value, value); }

  __device__ __forceinline__ static float power_of(const StoredScales& stored) {
    return kHasMantissas ? Mantissa::power_of(stored.scale) : decode_e8m0(stored.scale);
  }
  __device__ __forceinline__ static float clamp_to_float16(float power) {
    return fminf(fmaxf(power, 0x1p-24F), 0x1p15F);
  }

  // INT4's codes less their zero point. A float16 has room for a code where it lies in its byte, as in
  // Marlin.
  __device__ __forceinline__ static Pair whole_pair(uint32_t word, int i, Pair offset) {
    if (kBFloat16 || i % 2 == 0)
      return __hsub2_rn(pair_of(ptx::select_bits(0x000F000F, word >> (4 * i), kWholeBase)), offset);
    const Pair sixteen_times = pair_of(ptx::select_bits(0x00F000F0, word >> (4 * i - 4), kWholeBase));
    return __hfma2(sixteen_times, pair_of(twice(1.0F / 16)), __hsub2_rn(pair_of(twice(1024 - 64)), offset));
  }

  // A code's three magnitude bits at the foot of the exponent, and its sign at 15, are its value times 2^-126
  // or 2^-14. `two` has one code there, and another a few bits lower.
  __device__ __forceinline__ static uint32_t e2m1_pair(uint32_t word, int i) {
    if constexpr (kBFloat16) {
      const uint32_t two = i < 2 ? ptx::select_bits(0x01DC01DC, word << 2, word << 8)
                                 : ptx::select_bits(0x01DC01DC, word >> 6, word);
      return (i % 2 == 0 ? two << 4 : two) & 0x81C081C0;
    } else {
      const uint32_t two = i % 2 == 0 ? ptx::select_bits(0x0E0E0E0E, word << 1, word << 4)
                                      : ptx::select_bits(0x0E0E0E0E, word >> 3, word);
      return (i < 2 ? two << 8 : two) & 0x8E008E00;
    }
  }

  // 8-bit codes come by way of float16, of which E5M2 is the upper byte. A bfloat16 holds them exactly.
  __device__ __forceinline__ static uint32_t of_float16(uint32_t pair) {
    if constexpr (!kBFloat16) return pair;
    const float2 values = cuda::unpack_pair<Float16>(pair);
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  }
};

// An INT4 codec for a loop that has no time to ask.
template <typename Base, bool kHasZeroPoints>
struct KnownZeroPoints : Base {
  __device__ __forceinline__ static bool has_zero_points(const quant::Format& /*format*/) {
    return kHasZeroPoints;
  }
};

// Eight elements of a token, paired as the weights are. `swapped` gives 4 bits' pairs in the order 1, 0,
// 3, 2.
template <int kBits>
__device__ __forceinline__ uint4 pair_up(const uint4& x, bool swapped = false) {
  if constexpr (kBits == 8) return x;
  const uint32_t even = swapped ? 0x7632 : 0x5410;
  const uint32_t odd = swapped ? 0x5410 : 0x7632;
  return {__byte_perm(x.x, x.z, even), __byte_perm(x.x, x.z, odd), __byte_perm(x.y, x.w, even),
          __byte_perm(x.y, x.w, odd)};
}

// Calls `Work<Codec>(arguments...).run()`, for a format of kBits bits, or any. A lambda might not be inlined,
// and a call would make ptxas serialize the wgmmas.
template <template <typename> typename Work, typename T, int kBits = 0>
__device__ __forceinline__ void run_with_codec(const quant::Format& format, const auto&... arguments) {
  if constexpr (kBits != 4) {
    if (format.family == Family::kMxFp8) return Work<Codec<Family::kMxFp8, T>>(arguments...).run();
    if (format.family == Family::kFp8) return Work<Codec<Family::kFp8, T>>(arguments...).run();
  }
  if constexpr (kBits != 8) {
    if (format.family == Family::kMxFp4) return Work<Codec<Family::kMxFp4, T>>(arguments...).run();
    if (format.family == Family::kNvFp4) return Work<Codec<Family::kNvFp4, T>>(arguments...).run();
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (format.float16_scales) return Work<Codec<Family::kInt4, T, true>>(arguments...).run();
    }
    Work<Codec<Family::kInt4, T, false>>(arguments...).run();
  }
}

}  // namespace turnout::gemm::packed
