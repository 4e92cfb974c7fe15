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

// In a piece a lane takes one chunk. Its pre-activations are asked for one piece ahead. While a warp is in a
// piece it feeds no tensor core, so a piece has no branch and few waits: a row's dot product is only added up
// at the end.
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

  __device__ __forceinline__ void prepare(const Strip& strip) {
#pragma unroll
    for (int piece = 0; piece < kPrefetchDistance; ++piece) prefetch(place_of(strip, piece));
    weights.load(params.slots, strip);
    load(place_of(strip, 0));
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
    const int index = half * kPiecesPerHalf + piece;
    prefetch(place_of(strip, index + kPrefetchDistance));
    ChunkPair values = activation.interleaved ? deinterleave(upcoming) : upcoming;
    uint4 weighted;
    const float dot = differentiate(grads, row_weight, values, weighted);
    if (activation.interleaved) values = interleave(values);

    const Place place = place_of(strip, index);
    T* gradient = paired_at(params.grad_preactivation, place);
    ptx::st_streaming_if(place.exists, gradient, values.first);
    ptx::st_streaming_if(place.exists & activation.gated, gradient + params.second_chunk, values.second);
    ptx::st_streaming_if(place.exists & static_cast<bool>(params.out),
                         element_at<T>(params.out.first, place.row, place.column), weighted);
    staging.leave_term(local_row, lane_index() % 16, place.exists ? dot : 0.0F);
    load(place_of(strip, index + 1));

    if (piece < kPiecesPerHalf - 1 || params.dots == nullptr) return;
    const float total = staging.sum_of_terms(lane_index() % kWarpRows);
    if (lane_index() < min(strip.rows, kWarpRows))
      params.dots[int64_t{strip.row + lane_index()} * ceil_div(params.n, kDotColumns) +
                  strip.column / kDotColumns + half] = total;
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
    const int in_tile = half * kHalfColumns + lane_index() % 16 * 8;
    const int column = strip.column + in_tile;
    return {
        strip.row + local_row, column,
        static_cast<bool>((local_row < strip.rows) & (column < params.n) & (in_tile < params.tiling.tile_n))};
  }

  // The first of a place's two chunks among the pre-activations, or among their gradients.
  __device__ __forceinline__ T* paired_at(const Matrix& matrix, const Place& place) const {
    return element_at<T>(matrix, place.row, place.column << params.activation.interleaved);
  }

  // What does not exist is left as it was, and reaches no result.
  __device__ __forceinline__ void load(const Place& place) {
    const T* first = paired_at(params.preactivation, place);
    ptx::ld_streaming_if(place.exists, first, upcoming.first);
    ptx::ld_streaming_if(place.exists & params.activation.gated, first + params.second_chunk,
                         upcoming.second);
  }

  // Neighbouring lanes share a sector of each chunk, so each asks for one.
  __device__ __forceinline__ void prefetch(const Place& place) const {
    ptx::prefetch_l2_if(place.exists,
                        paired_at(params.preactivation, place) + lane_index() % 2 * params.second_chunk);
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
