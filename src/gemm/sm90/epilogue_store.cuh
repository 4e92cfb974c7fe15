// The epilogue that stores the product. consumer.cuh says when each member of an epilogue is called.
#pragma once

#include "gemm/sm90/staging.cuh"

namespace turnout::gemm::sm90 {

// Stores float32 results straight from the accumulators. Loads go in batches, so that accumulating pays for
// few round trips to memory.
template <bool kTransposed, bool kMayAccumulate, int kColumns>
__device__ __forceinline__ void store_floats(const Params& params, const Strip& strip,
                                             const Accumulators<kColumns>& accumulators, float* matrix) {
  constexpr int kBatch = kTransposed ? 8 : 16;
  const int row = lane_index() / 4;
  const int column = strip.column + lane_index() % 4 * 2;
  const int64_t row_stride = kTransposed ? 1 : params.out.first.row_stride;
  const int64_t col_stride = kTransposed ? params.out.first.col_stride : 1;
  const int blocks = (params.n - strip.column) / 8;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    if (row + 8 * part >= strip.rows) continue;
    float* start = matrix + (strip.row + row + 8 * part) * row_stride + column * col_stride;
#pragma unroll
    for (int first = 0; first < kColumns / 8; first += kBatch) {
      float2 old[kBatch] = {};
      const float* source = start + 8 * first * col_stride;
#pragma unroll
      for (int j = 0; j < kBatch; ++j, source += 8 * col_stride) {
        if (!kMayAccumulate || !params.accumulate || first + j >= blocks) continue;
        old[j] =
            kTransposed ? float2{source[0], source[col_stride]} : *reinterpret_cast<const float2*>(source);
      }
      float* target = start + 8 * first * col_stride;
#pragma unroll
      for (int j = 0; j < kBatch; ++j, target += 8 * col_stride) {
        if (first + j >= blocks) continue;
        const int index = 4 * (first + j) + 2 * part;
        const float2 value{accumulators.values[index] + old[j].x, accumulators.values[index + 1] + old[j].y};
        if (kTransposed) {
          target[0] = value.x;
          target[col_stride] = value.y;
        } else {
          *reinterpret_cast<float2*>(target) = value;
        }
      }
    }
  }
}

// Only a wgrad can have an output that is contiguous along M.
template <typename T, bool kWgrad>
struct StoreEpilogue {
  static constexpr int kPiecesPerHalf = 2;
  static constexpr int kChunksPerPiece = 4;  // of each lane
  static constexpr bool kTakesBias = !kWgrad;

  const Params& params;
  RowWeights weights;

  __device__ __forceinline__ bool transposed() const { return kWgrad && params.out.first.col_stride != 1; }
  __device__ __forceinline__ void prepare(const Strip& strip) {
    if (!kWgrad && params.slots.weights) weights.load(params.slots, strip);
  }

  // float32 results cannot be staged in 16 bits.
  template <int kColumns>
  __device__ __forceinline__ bool finish_at_once(const Strip& strip,
                                                 const Accumulators<kColumns>& accumulators) const {
    if (params.out.first.dtype != DType::kFloat32) return false;
    if (transposed()) {
      store_floats<true, kWgrad>(params, strip, accumulators, matrix<float>(strip));
    } else {
      store_floats<false, kWgrad>(params, strip, accumulators, matrix<float>(strip));
    }
    return true;
  }

  __device__ __forceinline__ void run_piece(const Strip& strip, int half, int piece,
                                            const StagingBuffer<T>& staging) const {
    const int lane = lane_index();
    const Matrix& out = params.out.first;
    const int first_column = strip.column + half * kHalfColumns;
    uint4 chunks[kChunksPerPiece];
    if (transposed()) {
      const int column = piece * 64 + staging.warp_in_group() * 16 + lane / 8;
      const int row = lane % 8 * 8 - staging.warp_in_group() * kWarpRows;
      T* target = matrix<T>(strip) + (first_column + column) * out.col_stride + strip.row + row;
#pragma unroll
      for (int i = 0; i < kChunksPerPiece; ++i) chunks[i] = staging.read_transposed(column + 4 * i, lane % 8);
#pragma unroll
      for (int i = 0; i < kChunksPerPiece; ++i) {
        if (row < strip.rows && first_column + column + 4 * i < params.n)
          __stcs(reinterpret_cast<uint4*>(target + 4 * i * out.col_stride), chunks[i]);
      }
    } else {
      const int row = piece * 8 + lane / 16;
      const int column = first_column + lane % 16 * 8;
      T* target = matrix<T>(strip) + (strip.row + row) * out.row_stride + column;
#pragma unroll
      for (int i = 0; i < kChunksPerPiece; ++i) chunks[i] = staging.read(row + 2 * i, lane % 16);
      if (!kWgrad && params.slots.weights) {
#pragma unroll
        for (int i = 0; i < kChunksPerPiece; ++i) chunks[i] = weighted(chunks[i], weights.of(row + 2 * i));
      }
#pragma unroll
      for (int i = 0; i < kChunksPerPiece; ++i) {
        if (row + 2 * i < strip.rows && column < params.n) {
          __stcs(reinterpret_cast<uint4*>(target + 2 * i * out.row_stride), chunks[i]);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ static uint4 weighted(uint4 chunk, float weight) {
    float values[8];
    cuda::unpack_vector<T>(chunk, values);
#pragma unroll
    for (float& value : values) value = fmaf(weight, value, 0.0F);
    return cuda::pack_vector<T>(values);
  }

  template <typename Element>
  __device__ __forceinline__ Element* matrix(const Strip& strip) const {
    return static_cast<Element*>(params.out.first.data) + (kWgrad ? strip.group * params.out.stride : 0);
  }
};

}  // namespace turnout::gemm::sm90
