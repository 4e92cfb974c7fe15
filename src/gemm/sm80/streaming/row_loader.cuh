// A block copies the steps of its rows to shared memory, over again for each tile. A thread has the same
// *chunk* of eight elements in every few rows. What lies past the end of the sum becomes zero.
#pragma once

#include "gemm/rounding.h"
#include "gemm/sm80/streaming/params.cuh"

namespace turnout::gemm::packed::streaming {

// For any stride.
inline __device__ __noinline__ void load_elements(const uint16_t* source, int64_t stride, int count,
                                                  uint32_t target) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    ptx::st_shared<uint16_t>(target + 2 * i, i < count ? __ldcg(source + i * stride) : 0);
}

// Sixteen lanes hold a row's block of 128.
__device__ __forceinline__ uint4 round_block(const uint4& chunk) {
  float values[8];
  cuda::unpack_vector<BFloat16>(chunk, values);
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = quant::update_amax(amax, value);
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2)
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  const BlockRounding rounding(amax);
#pragma unroll
  for (int i = 0; i < 8; i += 2) rounding.round(values[i], values[i + 1]);
  return cuda::pack_vector<BFloat16>(values);
}

template <typename Format>
class RowLoader {
 public:
  static constexpr int kRowBytes = row_bytes(Format::kBits);

  __device__ __forceinline__ RowLoader(const Params& params, const Work& work)
      : params_(params),
        rows_(work.rows),
        row_(opaque(threadIdx.x / kChunks)),
        stride_(blockDim.x / kChunks),
        turns_(uniform((rows_ - row_ + stride_ - 1) / stride_)),
        source_(params.source == Source::kSlot
                    ? 0
                    : params.x.source_row(work.first_row + min(lane_index(), work.rows - 1))),
        element_(8 * chunk()),
        target_(opaque(row_ * kRowBytes + place_of(chunk() / Format::kOctets / 4, chunk() % Format::kOctets,
                                                   chunk() / Format::kOctets % 4))) {}

  __device__ __forceinline__ void load(uint32_t rows) {
    const Matrix& x = params_.x.matrix;
    if (params_.rows_in_chunks) {
      const void* start = static_cast<const uint16_t*>(x.data) + element_;
      for_each_row([&](int i, int source) {
        ptx::cp_async_or_zero_if(has(i), own(rows, i),
                                 ptx::mad_wide(source, 2 * static_cast<uint32_t>(x.row_stride), start),
                                 element_ < params_.depth());
      });
    } else {
      for_each_row([&](int i, int source) {
        if (has(i))
          load_elements(x.at<uint16_t>(source, element_), x.col_stride, params_.depth() - element_,
                        own(rows, i));
      });
    }
    element_ += Format::kStepElements;
    if (element_ >= params_.steps * Format::kStepElements)
      element_ %= static_cast<uint32_t>(Format::kStepElements);
  }

  // Once a thread's own chunks have arrived, it pairs their elements as the weights', or rounds them.
  __device__ __forceinline__ void prepare(uint32_t rows) const {
    if constexpr (Format::kBits == 4) {
#pragma unroll 1
      for (int i = 0; has(i); ++i) store(own(rows, i), pair_up<4>(ptx::ld_shared_v4(own(rows, i))));
    } else if constexpr (Format::kHasMantissas && std::is_same_v<typename Format::Value, BFloat16>) {
      if (!params_.rounds_rows) return;
#pragma unroll 1
      for (int i = 0; i < turns_; ++i) {
        const uint4 rounded = round_block(has(i) ? ptx::ld_shared_v4(own(rows, i)) : uint4{});
        if (has(i)) store(own(rows, i), rounded);
      }
    }
  }

  // The same octet of a quad's four pieces lies side by side.
  __device__ __forceinline__ static uint32_t place_of(uint32_t quad, uint32_t octet, uint32_t piece) {
    return ((quad * Format::kOctets + octet) * 4 + piece) * 16;
  }

 private:
  static constexpr int kChunks = Format::kStepElements / 8;

  __device__ __forceinline__ static uint32_t chunk() { return lane_index() % kChunks; }
  __device__ __forceinline__ bool has(int i) const { return row_ + i * stride_ < rows_; }
  __device__ __forceinline__ uint32_t own(uint32_t rows, int i) const {
    return rows + target_ + i * stride_ * kRowBytes;
  }

  // All lanes take part.
  __device__ __forceinline__ void for_each_row(auto&& body) const {
#pragma unroll 1
    for (int i = 0; i < turns_; ++i) body(i, __shfl_sync(kAllLanes, source_, row_ + i * stride_));
  }

  __device__ __forceinline__ static void store(uint32_t address, const uint4& chunk) {
    *static_cast<uint4*>(__cvta_shared_to_generic(address)) = chunk;
  }

  const Params& params_;
  const int rows_;
  const int row_;  // the thread's first
  const int stride_;
  const int turns_;   // of the warp
  const int source_;  // of row l
  int element_;
  const uint32_t target_;
};

// Beside plain weights each warp copies its one row for itself, so that it waits for no other.
template <typename T>
class RowLoader<Plain<T>> {
 public:
  __device__ __forceinline__ RowLoader(const Params& params, const Work& /*work*/)
      : params_(params),
        start_(params.x.matrix.at<uint16_t>(params.source == Source::kSlots ? warp_index() : 0)),
        target_(opaque(warp_index() * row_bytes(16) + 16 * lane_index())),
        element_(8 * lane_index()) {}

  __device__ __forceinline__ void load(uint32_t rows) {
    constexpr int kElements = Plain<T>::kStepElements;
    ptx::cp_async_or_zero_if(lane_index() < kElements / 8, rows + target_, start_ + element_,
                             element_ < params_.depth());
    element_ += kElements;
    if (element_ >= params_.steps * kElements) element_ %= static_cast<uint32_t>(kElements);
  }

  __device__ __forceinline__ void prepare(uint32_t /*rows*/) const {}

 private:
  const Params& params_;
  const uint16_t* const start_;
  const uint32_t target_;
  int element_;
};

}  // namespace turnout::gemm::packed::streaming
