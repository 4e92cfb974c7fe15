#include "gemm/cpu/packed_loops.h"

#include "gemm/cpu/codecs.h"

namespace turnout::gemm::cpu {
namespace {

// Lines past the end repeat the last.
template <typename Codec>
inline Line line_of(const Codec& codec, Range lines, int64_t index) {
  return codec.line(static_cast<int>(lines.begin + min_of(index, lines.size - 1)));
}

template <typename Codec>
void dequantize_elements(const Codec& codec, const Line& line, int64_t begin, int64_t end, float* to) {
  for (int64_t first = begin; first < end; first += Codec::kStep) {
    const Place place = codec.place(first);
    for (int64_t i = first; i < min_of(first + Codec::kStep, end); ++i) to[i] = codec.one(line, place, i);
  }
}

void dequantize_plainly(const PackedLines& from, const Matrix& to) {
  dispatch_codec(from, [&](const auto& codec) {
    for (int64_t i = 0; i < from.lines.size; ++i)
      dequantize_elements(codec, line_of(codec, from.lines, i), 0, from.depth.size, to.at<float>(i));
  });
}

#ifdef __x86_64__

// Lines that are read side by side, so that their sums do not wait for each other.
constexpr int kLines = 4;

// Short lines lie too close together for the processor to see streams in them. So each 32 elements fetch a
// piece of the next lines but four.
template <int kBits>
inline void prefetch(const Line& first, int64_t pitch, int64_t element) {
  constexpr int kAtOnce = kBits / 4;
  for (int i = 0; i < kAtOnce; ++i) {
    __builtin_prefetch(first.codes + (2 * int64_t{kLines} + (((element >> 5) * kAtOnce + i) & 3)) * pitch +
                       (element * kAtOnce >> 1));
  }
}

// The sum of 16 lanes, in the order of stream_multiply.
TURNOUT_AVX2 inline float total(__m256 low, __m256 high) {
  const __m256 eight = low + high;
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// These take the codec and the ranges by value, so that their stores cannot change them.

template <typename Codec>
TURNOUT_AVX2 void dequantize_avx2(const Codec codec, Range lines, int64_t depth, const Matrix& to) {
  const int64_t whole = depth / Codec::kStep * Codec::kStep;
  for (int64_t index = 0; index < lines.size; ++index) {
    const Line line = line_of(codec, lines, index);
    auto* floats = to.at<float>(index);
    for (int64_t block = 0; block < whole; block += codec.block()) {
      const auto shared = codec.begin_8(line, codec.place(block));
      for (int64_t step = block; step < min_of(block + codec.block(), whole); step += Codec::kStep) {
#pragma GCC unroll 4
        for (int i = 0; i < Codec::kStep; i += 8)
          _mm256_storeu_ps(floats + step + i, Codec::eight(shared, line, step + i));
      }
    }
    dequantize_elements(codec, line, whole, depth, floats);
  }
}

template <typename Codec>
TURNOUT_AVX2 void add_dot_products_avx2(const Codec codec, const float* row, Range lines, int64_t depth,
                                        int64_t pitch, float* accumulators) {
  for (int64_t first = 0; first < lines.size; first += kLines) {
    const Line own[kLines]{line_of(codec, lines, first), line_of(codec, lines, first + 1),
                           line_of(codec, lines, first + 2), line_of(codec, lines, first + 3)};
    __m256 sums[kLines][2] = {};
    for (int64_t block = 0; block < depth; block += codec.block()) {
      const Place place = codec.place(block);
      const int64_t end = min_of(block + codec.block(), depth);
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) {
        const auto shared = codec.begin_8(own[line], place);
        int64_t step = block;
        do {
          if (line == 0) prefetch<Codec::kBits>(own[0], pitch, step);
#pragma GCC unroll 4
          for (int i = 0; i < Codec::kStep; i += 8)
            sums[line][i / 8 % 2] +=
                _mm256_loadu_ps(row + step + i) * Codec::eight(shared, own[line], step + i);
        } while ((step += Codec::kStep) < end);
      }
    }
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      if (first + line < lines.size) accumulators[first + line] += total(sums[line][0], sums[line][1]);
    }
  }
}

template <typename Codec>
TURNOUT_AVX512 void add_dot_products_avx512(const Codec codec, const float* row, Range lines, int64_t depth,
                                            int64_t pitch, float* accumulators) {
  constexpr bool kIsMixed = Codec::kBits == 4;  // as look_up_16 leaves its lanes
  const Words16 mixed{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  const Words16 in_order{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  for (int64_t first = 0; first < lines.size; first += kLines) {
    const Line own[kLines]{line_of(codec, lines, first), line_of(codec, lines, first + 1),
                           line_of(codec, lines, first + 2), line_of(codec, lines, first + 3)};
    __m512 sums[kLines] = {};
    for (int64_t step = 0; step < depth;) {
      const Place place = codec.place(step);
      const int64_t end = min_of(step + codec.block(), depth);
      __m512 shared[kLines];
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) shared[line] = codec.begin_16(own[line], place);
      do {
        prefetch<Codec::kBits>(own[0], pitch, step);
#pragma GCC unroll 2
        for (int i = 0; i < Codec::kStep; i += 16) {
          __m512 factors = _mm512_loadu_ps(row + step + i);
          if constexpr (kIsMixed) factors = permute(factors, mixed);
#pragma GCC unroll 4
          for (int line = 0; line < kLines; ++line)
            sums[line] += factors * Codec::sixteen(shared[line], own[line], step + i);
        }
      } while ((step += Codec::kStep) < end);
    }
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      float lanes[16];
      _mm512_storeu_ps(lanes, kIsMixed ? permute(sums[line], in_order) : sums[line]);
      if (first + line < lines.size)
        accumulators[first + line] += total(_mm256_loadu_ps(lanes), _mm256_loadu_ps(lanes + 8));
    }
  }
}

void dequantize_in_vectors(const PackedLines& from, const Matrix& to) {
  dispatch_codec(from, [&](const auto& codec) { dequantize_avx2(codec, from.lines, from.depth.size, to); });
}

template <bool kAvx512>
void add_dot_products(const float* row, const PackedLines& w, float* accumulators) {
  dispatch_codec(w, [&]<typename Codec>(const Codec& codec) {
    (kAvx512 ? add_dot_products_avx512<Codec>
             : add_dot_products_avx2<Codec>)(codec, row, w.lines, w.depth.size, w.part.pitch, accumulators);
  });
}

#endif

}  // namespace

std::span<const PackedLoops> packed_loops() {
  static constexpr PackedLoops kAll[]{
#ifdef __x86_64__
      {dequantize_in_vectors, add_dot_products<true>},
      {dequantize_in_vectors, add_dot_products<false>},
#endif
      {dequantize_plainly, nullptr}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("f16c"))
    return std::span(kAll).last(1);
  if (!__builtin_cpu_supports("avx512f")) return std::span(kAll).last(2);
#endif
  return kAll;
}

}  // namespace turnout::gemm::cpu
