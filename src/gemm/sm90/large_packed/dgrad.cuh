// A warp's weights in a dgrad, where the sum runs across the lines. A transposing ldmatrix gives a lane the
// same 16 bits of two consecutive lines. Those are pairs as the codec takes them, so the terms keep their
// order, and the lane's columns are the elements in those bits. consumer.cuh says when each member is called.
#pragma once

#include "gemm/sm90/large_packed/consumer.cuh"
#include "gemm/sm90/large_packed/dgrad_scales.cuh"

namespace turnout::gemm::sm90::large_packed {

template <typename Codec>
class DgradWeights {
 public:
  using Format = Codec;

  __device__ __forceinline__ DgradWeights(const Launch& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ static int column_of(int i) {
    return kBits == 4 ? lane_index() / 4 * 4 + i : i / 2 * 16 + lane_index() / 4 * 2 + i % 2;
  }

  __device__ __forceinline__ void begin(const Tile& tile, const WarpColumns& /*columns*/,
                                        packed::StoredColumn<Format>& /*stored*/) {
    scales_.begin(tile);
  }

  template <int kCount>
  __device__ __forceinline__ void multiply(int part, int step, const Stages& stages,
                                           float (&accumulators)[2][kCount], auto&& once_started) {
    if constexpr (Format::kHasMantissas || kHasGlobal) rescale(accumulators, scales_.ratio_at(part, step));
    const bool unusual = scales_.enter(part, step);
    const uint64_t rows = ptx::matrix_descriptor(stages.rows(), 0);
    const uint32_t codes = stages.codes() + own_codes();
    stages.wait_until_full();
    // The loads for a run are made while the wgmmas of the one before it start.
    uint32_t words[4];
    packed::Terms both[2];
    ptx::ldmatrix_x4<true>(words, codes);
    scales_.template read<false>(0, both);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t fragments[2][4];
      dequantize<false>(words, run, both, fragments);
      if (Format::kMayBeUnusual && unusual) {
        scales_.template read<true>(run, both);
        dequantize<true>(words, run, both, fragments);
      }
      ptx::pin(fragments[0]);
      ptx::pin(fragments[1]);
      if (run + 1 < kRuns) {
        if ((run + 1) % kRunsPerLoad == 0) ptx::ldmatrix_x4<true>(words, codes + (run + 1) * 16 * kLineBytes);
        scales_.template read<false>(run + 1, both);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ptx::wgmma_from_registers<T>(accumulators[i], fragments[i], rows_at(rows, run));
      cute::warpgroup_commit_batch();
      scales_.prepare_next(kRuns - 1 - run);
      cute::warpgroup_wait<1>();
      if (run == 0) once_started();
    }
  }

  __device__ __forceinline__ void factors(const packed::StoredColumn<Format>& /*stored*/,
                                          float (&to)[4]) const {
#pragma unroll
    for (float& factor : to) factor = Format::kShortfall * scales_.factor();
  }

  template <int kCount>
  __device__ __forceinline__ static void stage(const float (&p)[2][kCount], uint32_t address) {
    address += lane_index() % 4 * 2 * kStagingRowBytes + 2 * column_of(0);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int first = i / 2 * 4 + i % 2;
      const uint32_t row = address + (i / 2 * 8 + i % 2) * kStagingRowBytes;
      const uint32_t pairs[2] = {cuda::pack_pair<T>(p[0][first], p[0][first + 2]),
                                 cuda::pack_pair<T>(p[1][first], p[1][first + 2])};
      if constexpr (kBits == 4) {
        ptx::st_shared_v2(row, {__uint_as_float(pairs[0]), __uint_as_float(pairs[1])});
      } else {
        ptx::st_shared<uint32_t>(row, pairs[0]);
        ptx::st_shared<uint32_t>(row + 32, pairs[1]);
      }
    }
  }

 private:
  using T = Format::Value;

  static constexpr int kBits = Format::kBits;
  static constexpr int kLines = Format::kQuadElements;  // of a step
  static constexpr int kLineBytes = 128;                // in a box
  static constexpr int kRuns = kLines / 16;
  static constexpr int kRunsPerLoad = kBits == 4 ? 2 : 1;
  static constexpr bool kHasGlobal = Format::kFamily == quant::Family::kNvFp4;

  __device__ __forceinline__ const quant::Format& format() const { return launch_.format(); }

  // The address that the lane gives to ldmatrix, under TMA's swizzle.
  __device__ __forceinline__ uint32_t own_codes() const {
    const int lane = lane_index();
    if constexpr (kBits == 4) return lane * kLineBytes + (warp_ ^ lane % 8) * 16;
    return warp_ / 4 * kBoxBytes + lane % 16 * kLineBytes + ((warp_ % 4 * 2 + lane / 16) ^ lane % 8) * 16;
  }

  // Register 2e + h of a fragment has the first or last eight lines, for the lane's column h.
  template <bool kMend>
  __device__ __forceinline__ void dequantize(const uint32_t (&words)[4], int run,
                                             const packed::Terms (&terms)[2],
                                             uint32_t (&fragments)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int fragment = i / 4;
      const int eight = i / 2 % 2;
      const uint32_t word =
          kBits == 4 ? words[run % 2 * 2 + eight] : __byte_perm(words[2 * fragment + eight], 0, 0x3120);
      const int pair = kBits == 4 ? 2 * fragment + i % 2 : i % 2;
      uint32_t& weights = fragments[fragment][i % 4];
      weights = kMend ? Format::mend(weights, word, pair, terms[eight], format())
                      : Format::dequantize(word, pair, terms[eight]);
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void rescale(float (&accumulators)[2][kCount], float ratio) {
    if (__any_sync(kAllLanes, ratio != 1)) scale_accumulators(accumulators, {ratio, ratio, ratio, ratio});
  }

  const Launch& launch_;
  const int warp_;
  DgradScales<Format> scales_{launch_, warp_};
};

}  // namespace turnout::gemm::sm90::large_packed
