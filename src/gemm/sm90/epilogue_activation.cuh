// The epilogues that apply the activation and its gradient. problem.h has their formulas.
#pragma once

#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90 {

// Eight gates and their eight ups; or, before deinterleave(), sixteen values that alternate.
struct ChunkPair {
  uint4 first;
  uint4 second;
};

__device__ __forceinline__ uint32_t low_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
__device__ __forceinline__ uint32_t high_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

__device__ __forceinline__ ChunkPair deinterleave(const ChunkPair& pair) {
  const auto [a, b] = pair;
  return {{low_halves(a.x, a.y), low_halves(a.z, a.w), low_halves(b.x, b.y), low_halves(b.z, b.w)},
          {high_halves(a.x, a.y), high_halves(a.z, a.w), high_halves(b.x, b.y), high_halves(b.z, b.w)}};
}

__device__ __forceinline__ ChunkPair interleave(const ChunkPair& pair) {
  const auto [a, b] = pair;
  return {{low_halves(a.x, b.x), high_halves(a.x, b.x), low_halves(a.y, b.y), high_halves(a.y, b.y)},
          {low_halves(a.z, b.z), high_halves(a.z, b.z), low_halves(a.w, b.w), high_halves(a.w, b.w)}};
}

template <typename T>
__device__ __forceinline__ T* element_at(const Matrix& matrix, int row, int column) {
  return static_cast<T*>(matrix.data) + (int64_t{row} * static_cast<int32_t>(matrix.row_stride) + column);
}

template <typename T, typename Vector>
__device__ __forceinline__ void store_at(const Matrix& matrix, int row, int column, Vector value) {
  __stcs(reinterpret_cast<Vector*>(element_at<T>(matrix, row, column)), value);
}

// In a piece a lane takes chunks c and c + 8 of one row, which with paired gates are gates and their ups.
template <typename T>
struct ActivateEpilogue {
  static constexpr int kPiecesPerHalf = 4;
  static constexpr bool kTakesBias = true;

  const Params& params;

  __device__ __forceinline__ bool transposed() const { return false; }
  __device__ __forceinline__ void begin(const Strip& /*strip*/) {}
  __device__ __forceinline__ void prepare(const Strip& /*strip*/) {}
  __device__ __forceinline__ bool finish_at_once(const Strip& /*strip*/, const auto& /*accumulators*/) const {
    return false;
  }

  __device__ __forceinline__ void run_piece(const Strip& strip, int half, int piece,
                                            const StagingBuffer<T>& staging) const {
    const Activation& activation = params.activation;
    const Matrix& out = params.out.first;
    const int local_row = 4 * piece + lane_index() / 8;
    const int chunk = lane_index() % 8;
    ChunkPair values{staging.read(local_row, chunk), staging.read(local_row, chunk + 8)};

    const int width = out.cols;
    const int row = strip.row + local_row;
    const int start = strip.column + half * kHalfColumns;
    const int first = (params.paired_gates ? start / 2 : start) + 8 * chunk;
    const int second = first + (params.paired_gates ? width : kHalfColumns / 2);
    const bool has_first = local_row < strip.rows && first < (params.paired_gates ? width : params.n);
    const bool has_second = has_first && (params.paired_gates || second < params.n);
    if (params.preactivation) {
      if (has_first) store_at<T>(params.preactivation, row, first, values.first);
      if (has_second) store_at<T>(params.preactivation, row, second, values.second);
    }

    if (activation.interleaved) values = deinterleave(values);
#pragma unroll 1
    for (int pass = 0; pass < (activation.gated ? 1 : 2); ++pass, values.first = values.second) {
      const uint4 result = activate_chunk(values);
      if (activation.interleaved) {
        if (has_first) store_at<T>(out, row, first / 2, uint2{result.x, result.y});
        if (has_second) store_at<T>(out, row, second / 2, uint2{result.z, result.w});
      } else if (pass == 0 ? has_first : has_second) {
        store_at<T>(out, row, pass == 0 ? first : second, result);
      }
    }
  }

 private:
  __device__ __forceinline__ uint4 activate_chunk(const ChunkPair& values) const {
    float gates[8];
    float ups[8];
    cuda::unpack_vector<T>(values.first, gates);
    cuda::unpack_vector<T>(values.second, ups);
    dispatch_curve(params.activation.curve, [&]<Curve kCurve>() {
#pragma unroll
      for (int i = 0; i < 8; ++i) gates[i] = activate<kCurve>(params.activation, gates[i], ups[i]).value;
    });
    return cuda::pack_vector<T>(gates);
  }
};

// In a piece a lane takes one chunk. Its pre-activations are asked for one piece ahead.
template <typename T>
struct ActivateGradEpilogue {
  static constexpr int kPiecesPerHalf = 8;
  static constexpr bool kTakesBias = false;
  static constexpr int kPrefetchDistance = 3;  // pieces; one K step does not cover a trip to DRAM
  static_assert(kHalfColumns == kDotColumns);

  const Params& params;
  RowWeights weights;
  ChunkPair upcoming{};  // pre-activations for the next piece

  __device__ __forceinline__ bool transposed() const { return false; }

  __device__ __forceinline__ void begin(const Strip& strip) { weights.begin(params.slots, strip); }

  __device__ __forceinline__ void prepare(const Strip& strip) {
    upcoming = load(place_of(strip, 0));
#pragma unroll
    for (int piece = 1; piece < kPrefetchDistance; ++piece) prefetch(place_of(strip, piece));
    weights.prepare(params.slots);
  }

  __device__ __forceinline__ bool finish_at_once(const Strip& /*strip*/, const auto& /*accumulators*/) const {
    return false;
  }

  __device__ __forceinline__ void run_piece(const Strip& strip, int half, int piece,
                                            const StagingBuffer<T>& staging) {
    const Activation& activation = params.activation;
    const int local_row = 2 * piece + lane_index() / 16;
    const uint4 grads = staging.read(local_row, lane_index() % 16);
    const float row_weight = weights.of(local_row);
    ChunkPair values = activation.interleaved ? deinterleave(upcoming) : upcoming;
    uint4 weighted;
    float dot = differentiate(grads, row_weight, values, weighted);
    if (activation.interleaved) values = interleave(values);

    const int index = half * kPiecesPerHalf + piece;
    const Place place = place_of(strip, index);
    if (place.exists) {
      store_at<T>(params.grad_preactivation, place.row, first_chunk(place), values.first);
      if (activation.gated)
        store_at<T>(params.grad_preactivation, place.row, second_chunk(place), values.second);
      if (params.out) store_at<T>(params.out.first, place.row, place.column, weighted);
    }
    upcoming = load(place_of(strip, index + 1));
    prefetch(place_of(strip, index + kPrefetchDistance));

    if (params.dots == nullptr) return;
    if (!place.exists) dot = 0.0F;
#pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) dot += __shfl_xor_sync(kAllLanes, dot, distance);
    if (place.exists && lane_index() % 16 == 0) {
      params.dots[int64_t{place.row} * ceil_div(params.n, kDotColumns) + place.column / kDotColumns] = dot;
    }
  }

 private:
  struct Place {
    int row;
    int column;
    bool exists;
  };

  __device__ __forceinline__ Place place_of(const Strip& strip, uint32_t index) const {
    const auto half = static_cast<int>(index / kPiecesPerHalf);
    const auto piece = static_cast<int>(index % kPiecesPerHalf);
    const int local_row = 2 * piece + lane_index() / 16;
    const int column = strip.column + half * kHalfColumns + lane_index() % 16 * 8;
    return {strip.row + local_row, column,
            local_row < strip.rows && column < min(params.n, strip.column + params.tiling.tile_n)};
  }

  // Columns of a place's two chunks among the pre-activations.
  __device__ __forceinline__ int first_chunk(const Place& place) const {
    return params.activation.interleaved ? 2 * place.column : place.column;
  }
  __device__ __forceinline__ int second_chunk(const Place& place) const {
    return first_chunk(place) + (params.activation.interleaved ? 8 : params.n);
  }

  __device__ __forceinline__ ChunkPair load(const Place& place) const {
    ChunkPair values{};
    if (place.exists) {
      values.first = __ldcs(
          reinterpret_cast<const uint4*>(element_at<T>(params.preactivation, place.row, first_chunk(place))));
      if (params.activation.gated)
        values.second = __ldcs(reinterpret_cast<const uint4*>(
            element_at<T>(params.preactivation, place.row, second_chunk(place))));
    }
    return values;
  }

  __device__ __forceinline__ void prefetch(const Place& place) const {
    if (!place.exists) return;
    ptx::prefetch_l2(element_at<T>(params.preactivation, place.row, first_chunk(place)));
    if (params.activation.gated)
      ptx::prefetch_l2(element_at<T>(params.preactivation, place.row, second_chunk(place)));
  }

  // Replaces the pre-activations with their gradients, and returns the chunk's share of the row's dot
  // product.
  __device__ __forceinline__ float differentiate(uint4 grad_chunk, float row_weight, ChunkPair& values,
                                                 uint4& weighted) const {
    float dot = 0.0F;
    const auto pair = [&]<Curve kCurve, bool kPlain>(uint32_t grad_word, uint32_t& gate_word,
                                                     uint32_t& up_word) {
      const float2 grad = cuda::unpack_pair<T>(grad_word);
      const float2 gate = cuda::unpack_pair<T>(gate_word);
      const float2 up = cuda::unpack_pair<T>(up_word);
      const Activated x = activate<kCurve, kPlain>(params.activation, gate.x, up.x);
      const Activated y = activate<kCurve, kPlain>(params.activation, gate.y, up.y);
      dot = fmaf(grad.y, y.value, fmaf(grad.x, x.value, dot));
      const float2 scaled{row_weight * grad.x, row_weight * grad.y};
      gate_word = cuda::pack_pair<T>(scaled.x * x.by_gate, scaled.y * y.by_gate);
      up_word = cuda::pack_pair<T>(scaled.x * x.by_up, scaled.y * y.by_up);
      return cuda::pack_pair<T>(row_weight * x.value, row_weight * y.value);
    };
    dispatch_activation(params.activation, [&]<Curve kCurve, bool kPlain>() {
      weighted = {pair.template operator()<kCurve, kPlain>(grad_chunk.x, values.first.x, values.second.x),
                  pair.template operator()<kCurve, kPlain>(grad_chunk.y, values.first.y, values.second.y),
                  pair.template operator()<kCurve, kPlain>(grad_chunk.z, values.first.z, values.second.z),
                  pair.template operator()<kCurve, kPlain>(grad_chunk.w, values.first.w, values.second.w)};
    });
    return dot;
  }
};

}  // namespace turnout::gemm::sm90
