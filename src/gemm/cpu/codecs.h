// How the CPU dequantizes each kind of code: one at a time, eight with AVX2, or sixteen with AVX-512.
//
// A codec's `line` finds a line's codes and scales, and `place` where any line has the scale of an element.
// `begin_8` and `begin_16` prepare what the codes of that block share, such as a table of the 16 values that
// a 4-bit code can have. Elements count from the start of the stretch.
#pragma once

#include <array>
#include <type_traits>

#include "gemm/cpu/packed_loops.h"
#include "quant/decoder.h"

#ifdef __x86_64__
#include <immintrin.h>
#define TURNOUT_AVX2 __attribute__((target("avx2,fma,f16c")))
#define TURNOUT_AVX512 __attribute__((target("avx512f,fma,f16c")))
#endif

namespace turnout::gemm::cpu {

struct Line {
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* zero_points;
};

struct Place {
  int64_t scale;  // in bytes
  int64_t zero_point;
};

inline uint32_t nibble(const Line& line, int64_t element) {
  return line.codes[element / 2] >> (element % 2 * 4) & 15;
}

#ifdef __x86_64__

using Words8 = uint32_t __attribute__((vector_size(32)));
using Words16 = uint32_t __attribute__((vector_size(64)));

// Here and below, GCC 12 warns about its own header unless an instruction has a mask.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

// Only the low four bits of an index count.
TURNOUT_AVX512 inline __m512 permute(__m512 values, Words16 indices) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, reinterpret_cast<__m512i>(indices), values);
}

// Each lane has a 4-bit code in its lowest bits.
TURNOUT_AVX2 inline __m256i eight_nibbles(const Line& line, int64_t element) {
  return _mm256_srlv_epi32(_mm256_set1_epi32(quant::load_aligned<int32_t>(line.codes + (element >> 1))),
                           _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}

// The values of sixteen 4-bit codes, with the first eight in the even lanes.
TURNOUT_AVX512 inline __m512 look_up_16(__m512 values, const Line& line, int64_t element) {
  const auto codes = quant::load_aligned<int64_t>(line.codes + (element >> 1));
  return permute(values, reinterpret_cast<Words16>(_mm512_set1_epi64(codes)) >>
                             Words16{0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28});
}

template <typename T>
TURNOUT_AVX2 inline __m256 round_8(__m256 values) {
  if constexpr (std::is_same_v<T, Float16>)
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (std::is_same_v<T, float>) return values;
  const auto bits = reinterpret_cast<Words8>(values);
  const auto rounded = reinterpret_cast<__m256>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return _mm256_or_ps(rounded, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

template <typename T>
TURNOUT_AVX512 inline __m512 round_16(__m512 values) {
  if constexpr (std::is_same_v<T, Float16>)
    return _mm512_maskz_cvtph_ps(kAllLanes,
                                 _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (std::is_same_v<T, float>) return values;
  const auto bits = reinterpret_cast<Words16>(values);
  const auto rounded = reinterpret_cast<__m512>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return _mm512_mask_mov_ps(values, _mm512_cmp_ps_mask(values, values, _CMP_ORD_Q), rounded);
}

#endif

// E2M1 with an 8-bit scale for each kBlock elements.
template <int kBlock>
class Fp4Codec {
 public:
  static constexpr int kBits = 4;
  static constexpr int kStep = kBlock;

  explicit Fp4Codec(const PackedLines& w) : w_(w) {}

  static constexpr int block() { return kBlock; }
  Line line(int index) const {
    return {w_.part.codes + index * w_.part.pitch + w_.depth.begin / 2,
            w_.part.scales + w_.part.scale_index(index, 0)};
  }
  Place place(int64_t element) const {
    return {
        w_.part.scale_index(0, static_cast<int>(static_cast<uint64_t>(w_.depth.begin + element) / kBlock))};
  }
  float one(const Line& line, Place place, int64_t element) const {
    return values(line, place)[nibble(line, element)];
  }

#ifdef __x86_64__
  // The permutation takes three bits of each code. Shifted to the top, all four flip the sign and three more
  // bits, which are flipped beforehand as well.
  TURNOUT_AVX2 __m256i begin_8(const Line& line, Place place) const {
    return _mm256_castps_si256(_mm256_load_ps(values(line, place))) ^
           _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28);
  }
  TURNOUT_AVX2 static __m256 eight(__m256i flipped, const Line& line, int64_t element) {
    const __m256i codes = eight_nibbles(line, element);
    return _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(flipped, codes) ^ _mm256_slli_epi32(codes, 28));
  }
  TURNOUT_AVX512 __m512 begin_16(const Line& line, Place place) const {
    return _mm512_load_ps(values(line, place));
  }
  TURNOUT_AVX512 static __m512 sixteen(__m512 table, const Line& line, int64_t element) {
    return look_up_16(table, line, element);
  }
#endif

 private:
  const float* values(const Line& line, Place place) const {
    return (*w_.fp4_values)[line.scales[place.scale]].data();
  }

  PackedLines w_;
};

// Its values are rounded to T, and its scales are of type Scale.
template <typename T, typename Scale>
class Int4Codec {
 public:
  static constexpr int kBits = 4;
  static constexpr int kStep = 32;

  explicit Int4Codec(const PackedLines& w) : w_(w) {
    static constexpr uint8_t kMiddle = quant::kMiddleCode;
    if (!w.format.has_zero_points) w_.zero_points = {const_cast<uint8_t*>(&kMiddle)};
  }

  int block() const { return 1 << w_.format.block_shift; }
  Line line(int index) const {
    return {w_.part.codes + index * w_.part.pitch + w_.depth.begin / 2,
            w_.part.scales + index * w_.part.outer_stride * 2, w_.zero_points.template at<uint8_t>(index)};
  }
  Place place(int64_t element) const {
    const int64_t index = (w_.depth.begin + element) >> w_.format.block_shift;
    return {index * w_.part.inner_stride * 2, index * w_.zero_points.col_stride};
  }
  static float one(const Line& line, Place place, int64_t element) {
    const auto scale = quant::load_aligned<Scale>(line.scales + place.scale);
    return round_to<T>(differences(line, place)[nibble(line, element)] * to_float(scale));
  }

#ifdef __x86_64__
  struct Halves {
    __m256 low;
    __m256 high;
  };

  TURNOUT_AVX2 static Halves begin_8(const Line& line, Place place) {
    const __m256 scale = std::is_same_v<Scale, Float16>
                             ? _mm256_cvtph_ps(_mm256_castsi256_si128(scales(line, place)))
                             : _mm256_castsi256_ps(_mm256_slli_epi32(scales(line, place), 16));
    const float* steps = differences(line, place);
    return {round_8<T>(_mm256_loadu_ps(steps) * scale), round_8<T>(_mm256_loadu_ps(steps + 8) * scale)};
  }
  TURNOUT_AVX2 static __m256 eight(const Halves& table, const Line& line, int64_t element) {
    const __m256i codes = eight_nibbles(line, element);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, codes),
                            _mm256_permutevar8x32_ps(table.high, codes),
                            _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
  }
  TURNOUT_AVX512 static __m512 begin_16(const Line& line, Place place) {
    const __m512 scale =
        std::is_same_v<Scale, Float16>
            ? _mm512_maskz_cvtph_ps(kAllLanes, scales(line, place))
            : _mm512_set1_ps(to_float(quant::load_aligned<BFloat16>(line.scales + place.scale)));
    return round_16<T>(_mm512_loadu_ps(differences(line, place)) * scale);
  }
  TURNOUT_AVX512 static __m512 sixteen(__m512 table, const Line& line, int64_t element) {
    return look_up_16(table, line, element);
  }
#endif

 private:
#ifdef __x86_64__
  TURNOUT_AVX2 static __m256i scales(const Line& line, Place place) {
    return _mm256_set1_epi16(quant::load_aligned<int16_t>(line.scales + place.scale));
  }
#endif

  // Each code less the block's zero point.
  static const float* differences(const Line& line, Place place) {
    static constexpr auto kFromMinus255 = [] {
      std::array<float, 255 + 16> numbers{};
      for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<float>(i) - 255;
      return numbers;
    }();
    return kFromMinus255.data() + 255 - line.zero_points[place.zero_point];
  }

  PackedLines w_;
};

// Fp8 codes with scales of any kind, whose values are rounded to T.
template <typename T, typename Fp8>
class Fp8Codec {
 public:
  static constexpr int kBits = 8;
  static constexpr int kStep = 32;

  explicit Fp8Codec(const PackedLines& w) : w_(w) {}

  int block() const { return w_.format.block(); }
  Line line(int index) const {
    static constexpr float kOne = 1;
    const uint8_t* codes = w_.part.codes + index * w_.part.pitch + w_.depth.begin;
    if (!w_.format.has_float_scales()) return {codes, w_.part.scales + w_.part.scale_index(index, 0)};
    if (w_.exact) return {codes, reinterpret_cast<const uint8_t*>(&kOne)};
    if (w_.format.blocking == quant::Blocking::kSquare) index /= quant::kTileSide;
    return {codes, w_.part.scales + (w_.format.scales_whole_parts() ? 0 : 4 * w_.part.scale_index(index, 0))};
  }
  Place place(int64_t element) const {
    const auto first = static_cast<uint32_t>(w_.depth.begin + element);
    if (!w_.format.has_float_scales()) return {w_.part.scale_index(0, static_cast<int>(first / kStep))};
    return {w_.format.has_float_blocks() && !w_.exact ? first / quant::kTileSide * w_.part.inner_stride * 4
                                                      : 0};
  }
  float one(const Line& line, Place place, int64_t element) const {
    return round_to<T>(rounded_product(decode_fp8<Fp8>(line.codes[element]), scale(line, place)));
  }

#ifdef __x86_64__
  TURNOUT_AVX2 __m256 begin_8(const Line& line, Place place) const {
    return _mm256_set1_ps(scale(line, place));
  }
  TURNOUT_AVX2 static __m256 eight(__m256 scale, const Line& line, int64_t element) {
    const __m128i codes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(line.codes + element));
    return round_8<T>(_mm256_cvtph_ps(_mm256_castsi256_si128(halves(codes))) * kShortfall * scale);
  }
  TURNOUT_AVX512 __m512 begin_16(const Line& line, Place place) const {
    return _mm512_set1_ps(scale(line, place));
  }
  TURNOUT_AVX512 static __m512 sixteen(__m512 scale, const Line& line, int64_t element) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(line.codes + element));
    return round_16<T>(_mm512_maskz_cvtph_ps(kAllLanes, halves(codes)) * kShortfall * scale);
  }
#endif

 private:
  static constexpr float kShortfall = std::is_same_v<Fp8, E4M3> ? 0x1p8F : 1;

  float scale(const Line& line, Place place) const {
    const uint8_t* stored = line.scales + place.scale;
    return w_.format.has_float_scales() ? quant::load_aligned<float>(stored) : decode_e8m0(*stored);
  }

#ifdef __x86_64__
  // Float16 numbers that are smaller than the codes' values by kShortfall. E4M3's sign leaves a copy in the
  // top bit of the exponent. Adding 1 to the code carries into that bit only from a NaN, where it must be
  // set.
  TURNOUT_AVX2 static __m256i halves(__m128i codes) {
    const __m256i wide = _mm256_cvtepi8_epi16(codes);
    if constexpr (std::is_same_v<Fp8, E5M2>) return _mm256_slli_epi16(wide, 8);
    const __m256i shifted = _mm256_slli_epi16(wide, 7);
    return shifted ^ (_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000));
  }
#endif

  PackedLines w_;
};

// Calls body(codec).
template <typename Body>
void dispatch_codec(const PackedLines& w, Body&& body) {
  if (w.format.family == quant::Family::kMxFp4) return body(Fp4Codec<32>(w));
  if (w.format.family == quant::Family::kNvFp4) return body(Fp4Codec<16>(w));
  dispatch_float(w.dtype, [&]<typename T>() {
    if (w.format.family == quant::Family::kInt4)
      return w.format.float16_scales ? body(Int4Codec<T, Float16>(w)) : body(Int4Codec<T, BFloat16>(w));
    w.format.e5m2 ? body(Fp8Codec<T, E5M2>(w)) : body(Fp8Codec<T, E4M3>(w));
  });
}

}  // namespace turnout::gemm::cpu
