#include "gemm/cpu/nibbles.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace turnout::gemm::cpu {
namespace {

using quant::kRunLength;

// One line, whose elements count from the start of the stretch.
struct Line {
  const uint8_t* codes;
  const uint8_t* scales;
};

// Lines past the end repeat the last.
inline Line line_of(const Nibbles& w, int64_t index) {
  const auto line = static_cast<int>(w.lines.begin + min_of(index, w.lines.size - 1));
  return {w.part.codes + line * w.part.pitch + w.depth.begin / 2,
          w.part.scales + w.part.scale_index(line, 0)};
}

// Where each line's scale for an element lies among its `scales`.
inline int64_t scale_place(const Nibbles& w, int64_t element) {
  return w.part.scale_index(0, static_cast<int>((w.depth.begin + element) >> (w.block_length == 16 ? 4 : 5)));
}

inline const float* values_of(const Nibbles& w, const Line& line, int64_t place) {
  return (*w.values)[line.scales[place]].data();
}

void dequantize_from(int64_t first, const Nibbles& w, const Line& line, float* to) {
  for (int64_t run = first; run < w.depth.size; run += kRunLength) {
    const float* values = values_of(w, line, scale_place(w, run));
    for (int64_t i = run; i < min_of(run + kRunLength, w.depth.size); ++i)
      to[i] = values[line.codes[i / 2] >> (i % 2 * 4) & 15];
  }
}

void dequantize_plainly(const Nibbles& from, const Matrix& to) {
  for (int64_t i = 0; i < from.lines.size; ++i) dequantize_from(0, from, line_of(from, i), to.at<float>(i));
}

#ifdef __x86_64__

#define TURNOUT_AVX2 __attribute__((target("avx2,fma")))
#define TURNOUT_AVX512 __attribute__((target("avx512f,fma")))

// Lines that are read side by side, so that their sums do not wait for each other.
constexpr int kLines = 4;

// Short lines lie too close together for the processor to see streams in them. So each step fetches a
// piece of one of the next lines but four.
inline void prefetch(const Nibbles& w, const Line& first, int64_t element) {
  __builtin_prefetch(first.codes + (2 * int64_t{kLines} + (element >> 5 & 3)) * w.part.pitch +
                     (element >> 1));
}

template <typename Word>
Word load_codes(const Line& line, int64_t element) {
  Word word;
  __builtin_memcpy(&word, line.codes + (element >> 1), sizeof(word));
  return word;
}

// The sum of 16 lanes, in the order of stream_multiply.
TURNOUT_AVX2 inline float total(__m256 low, __m256 high) {
  const __m256 eight = low + high;
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Eight elements. The permutation takes three bits of each code. Shifted to the top, all four flip the sign
// and three more bits, which were flipped beforehand as well.
TURNOUT_AVX2 inline __m256 look_up_8(const float* values, const Line& line, int64_t element) {
  const __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(load_codes<int32_t>(line, element)),
                                          _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
  const __m256i flipped = _mm256_castps_si256(_mm256_load_ps(values)) ^
                          _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28);
  return _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(flipped, codes) ^ _mm256_slli_epi32(codes, 28));
}

TURNOUT_AVX2 void dequantize_avx2(const Nibbles& given, const Matrix& to) {
  const Nibbles from = given;  // which the stores cannot change
  const int64_t whole = from.depth.size / kRunLength * kRunLength;
  for (int64_t index = 0; index < from.lines.size; ++index) {
    const Line line = line_of(from, index);
    auto* floats = to.at<float>(index);
    for (int64_t i = 0; i < whole; i += kRunLength) {
      const float* values = values_of(from, line, scale_place(from, i));
      const __m256 low = look_up_8(values, line, i);
      const __m256 high = look_up_8(values, line, i + 8);
      _mm256_storeu_ps(floats + i, low);
      _mm256_storeu_ps(floats + i + 8, high);
    }
    dequantize_from(whole, from, line, floats);
  }
}

template <int kBlock>
TURNOUT_AVX2 void add_dot_products_avx2(const float* row, const Nibbles& w, float* accumulators) {
  for (int64_t first = 0; first < w.lines.size; first += kLines) {
    const Line lines[kLines]{line_of(w, first), line_of(w, first + 1), line_of(w, first + 2),
                             line_of(w, first + 3)};
    __m256 sums[kLines][2] = {};
    for (int64_t block = 0; block < w.depth.size; block += kBlock) {
      const int64_t place = scale_place(w, block);
      prefetch(w, lines[0], block);
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) {
        const float* values = values_of(w, lines[line], place);
#pragma GCC unroll 4
        for (int i = 0; i < kBlock; i += 8)
          sums[line][i / 8 % 2] +=
              _mm256_loadu_ps(row + block + i) * look_up_8(values, lines[line], block + i);
      }
    }
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      if (first + line < w.lines.size) accumulators[first + line] += total(sums[line][0], sums[line][1]);
    }
  }
}

using Indices = uint32_t __attribute__((vector_size(64)));

// Only the low four bits of an index count. Without a mask, GCC 12 warns about its own header.
TURNOUT_AVX512 inline __m512 permute(__m512 values, Indices indices) {
  return _mm512_maskz_permutexvar_ps(0xFFFF, reinterpret_cast<__m512i>(indices), values);
}

// Sixteen elements, with the first eight in the even lanes.
TURNOUT_AVX512 inline __m512 look_up_16(const float* values, const Line& line, int64_t element) {
  const auto codes = reinterpret_cast<Indices>(_mm512_set1_epi64(load_codes<int64_t>(line, element))) >>
                     Indices{0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28};
  return permute(_mm512_load_ps(values), codes);
}

template <int kBlock>
TURNOUT_AVX512 void add_dot_products_avx512(const float* row, const Nibbles& w, float* accumulators) {
  const Indices mixed{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  const Indices in_order{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  for (int64_t first = 0; first < w.lines.size; first += kLines) {
    const Line lines[kLines]{line_of(w, first), line_of(w, first + 1), line_of(w, first + 2),
                             line_of(w, first + 3)};
    __m512 sums[kLines] = {};
    for (int64_t block = 0; block < w.depth.size; block += kBlock) {
      const int64_t place = scale_place(w, block);
      prefetch(w, lines[0], block);
#pragma GCC unroll 2
      for (int i = 0; i < kBlock; i += kRunLength) {
        const __m512 factors = permute(_mm512_loadu_ps(row + block + i), mixed);
#pragma GCC unroll 4
        for (int line = 0; line < kLines; ++line)
          sums[line] += factors * look_up_16(values_of(w, lines[line], place), lines[line], block + i);
      }
    }
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      float lanes[kRunLength];
      _mm512_storeu_ps(lanes, permute(sums[line], in_order));
      if (first + line < w.lines.size)
        accumulators[first + line] += total(_mm256_loadu_ps(lanes), _mm256_loadu_ps(lanes + 8));
    }
  }
}

template <auto kFor16, auto kFor32>
void by_block_length(const float* row, const Nibbles& w, float* accumulators) {
  (w.block_length == 16 ? kFor16 : kFor32)(row, w, accumulators);
}

#endif

}  // namespace

std::span<const NibbleLoops> nibble_loops() {
  static constexpr NibbleLoops kAll[]{
#ifdef __x86_64__
      {dequantize_avx2, by_block_length<add_dot_products_avx512<16>, add_dot_products_avx512<32>>},
      {dequantize_avx2, by_block_length<add_dot_products_avx2<16>, add_dot_products_avx2<32>>},
#endif
      {dequantize_plainly, nullptr}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return std::span(kAll).last(1);
  if (!__builtin_cpu_supports("avx512f")) return std::span(kAll).last(2);
#endif
  return kAll;
}

}  // namespace turnout::gemm::cpu
