// A warp's weights in a dgrad, where the sum runs across the lines. A transposing ldmatrix gives a lane the
// same 16 bits of two consecutive lines. Those are pairs as the codec takes them, so the terms keep their
// order, and the lane's columns are the elements in those bits.
#pragma once

#include <utility>

#include "gemm/sm90/large_packed/dgrad_codecs.cuh"
#include "gemm/sm90/large_packed/main_loop.cuh"

namespace turnout::gemm::sm90::large_packed {

// The accumulators hold their sums divided by the latest step's factor.
template <typename Format, int kCount>
class DgradLoop {
 public:
  __device__ __forceinline__ explicit DgradLoop(const Sum<kCount>& sum) : sum_(sum) {}

  __device__ __forceinline__ void run() {
    if constexpr (Format::kRunsInPairs) {
      sum_.template run_in_pairs<Format::kHasFactors>(*this);
    } else {
      sum_.run_singly(*this);
    }
#pragma unroll
    for (float& factor : sum_.factors) factor = factor_;
  }

  template <bool kAsks>
  __device__ __forceinline__ void look_ahead() {
    if (kAsks) may_keep_powers_ = __all_sync(kAllLanes, read_header().y == 0);
  }
  __device__ __forceinline__ bool may_keep_powers() const { return may_keep_powers_; }

  template <bool kKeepsPowers = false>
  __device__ __forceinline__ void prepare(int step) {
    if (has_header(step)) header_ = read_header();
    if (step % 2 == 1) look_ahead<kKeepsPowers>();
    read<false, kKeepsPowers>(0);
    dequantize<false, kKeepsPowers>(0);
  }

  template <bool kKeepsPowers = false>
  __device__ __forceinline__ void multiply(int step, auto&& once_started) {
    if (has_header(step)) take_factor();
    if (Format::kMayBeUnusual && __any_sync(kAllLanes, header_.y != 0)) {
      once_started();
      return mend_and_multiply();
    }
#pragma unroll
    for (int run = 0; run < 2 * kChunks; ++run) {
      if (run > 0) dequantize<false, kKeepsPowers>(run % 2);
      if (run % 2 == 1 && run + 1 < 2 * kChunks) read<false, kKeepsPowers>(run / 2 + 1);
      start_wgmmas(run);
      if (run == 0) once_started();
    }
    if (Format::kMayBeUnusual) sum_.wait_for_wgmmas();
  }

 private:
  using T = Format::Value;

  static constexpr int kBits = Format::kBits;
  static constexpr int kChunks = Format::kQuadElements / kChunkLines;
  static constexpr int kLineBytes = 128;  // in a box

  __device__ __forceinline__ TermTable table() const { return {sum_.stages.scales()}; }
  __device__ __forceinline__ uint2 read_header() const {
    return ptx::ld_shared_v2(table().header(sum_.warp / 4));
  }

  // The address that the lane gives to ldmatrix, under TMA's swizzle.
  __device__ __forceinline__ uint32_t own_codes() const {
    const int lane = lane_index();
    const int warp = sum_.warp;
    if constexpr (kBits == 4) return lane * kLineBytes + (warp ^ lane % 8) * 16;
    return warp / 4 * kBoxBytes + lane % 16 * kLineBytes + ((warp % 4 * 2 + lane / 16) ^ lane % 8) * 16;
  }
  __device__ __forceinline__ int own_cell() const {
    const bool second_block = sum_.launch.format().family == quant::Family::kNvFp4 && lane_index() >= 16;
    return (second_block ? kWarpSize : 0) + 4 * sum_.warp + lane_index() % 4;
  }

  template <bool kMend, bool kKeepsPowers = false>
  __device__ __forceinline__ void read(int chunk) {
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      ptx::ldmatrix_x4<true>(words_[i],
                             sum_.stages.codes() + codes_ + (chunk * kChunkLines + 16 * i) * kLineBytes);
    if (!kKeepsPowers) layers_[0] = ptx::ld_shared_v4(table().cell(chunk, cell_));
    if (!kKeepsPowers && (Format::kHasSecondLayer || kMend))
      layers_[1] = ptx::ld_shared_v4(table().cell(chunk, cell_ + kWarpSize));
  }

  // Register 2e + h of a fragment has the first or last eight lines of a run, for the lane's column h.
  template <bool kMend, bool kKeepsPowers = false>
  __device__ __forceinline__ void dequantize(int run_of_chunk) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int fragment = i / 4;
      const int eight = 2 * run_of_chunk + i / 2 % 2;
      const uint32_t word =
          kBits == 4 ? words_[0][eight] : words_[run_of_chunk * (kBits / 8)][2 * fragment + eight % 2];
      if constexpr (kKeepsPowers) {
        fragments_[fragment][i % 4] = Format::convert(word, i % 2);
      } else {
        fragments_[fragment][i % 4] =
            Format::template dequantize<kMend>(word, (kBits == 4 ? 2 * fragment : 0) + i % 2,
                                               word_of(layers_[0], eight), word_of(layers_[1], eight));
      }
    }
    ptx::pin(fragments_[0]);
    ptx::pin(fragments_[1]);
  }

  __device__ __forceinline__ void start_wgmmas(int run) const {
    const uint64_t rows = rows_at(ptx::matrix_descriptor(sum_.stages.rows(), 0), run);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 2; ++i) ptx::wgmma_from_registers<T>(sum_.accumulators[i], fragments_[i], rows);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }

  __device__ __forceinline__ void mend_and_multiply() {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      read<true>(chunk);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        dequantize<true>(run);
        start_wgmmas(2 * chunk + run);
      }
      sum_.wait_for_wgmmas();
    }
  }

  __device__ __forceinline__ static bool has_header(int step) {
    return Format::kHasFactors && (kBits == 4 || step % 2 == 0);
  }

  // A global scale that is nothing beside the one before it is raised, so that the sums cannot overflow.
  __device__ __forceinline__ void take_factor() {
    const bool is_first = std::exchange(is_first_, false);
    if (!__any_sync(kAllLanes, header_.x != last_factor_)) return;
    const float last = factor_;
    factor_ = __uint_as_float(last_factor_ = header_.x);
    if (is_first || factor_ == last) return;
    if (kBits == 4 && fabsf(factor_) < 0x1p-40F * fabsf(last)) factor_ = 0x1p-40F * last;
    const float ratio = kBits == 4 ? __fdividef(last, factor_) : last * ptx::reciprocal(factor_);
    scale_accumulators(sum_.accumulators, {ratio, ratio, ratio, ratio});
  }

  const Sum<kCount>& sum_;
  const uint32_t codes_ = own_codes();
  const int cell_ = own_cell();
  uint32_t words_[kBits / 4][4];
  uint4 layers_[2] = {};
  uint32_t fragments_[2][4];  // of the next run
  uint2 header_{};
  bool may_keep_powers_ = false;
  bool is_first_ = true;
  float factor_ = 1;
  uint32_t last_factor_ = bit_cast<uint32_t>(1.0F);  // as the table gave it
};

template <typename T>
struct Dgrad {
  // The table leaves no difference between MXFP4 and NVFP4.
  template <int kCount>
  __device__ __forceinline__ static void add_up(const Sum<kCount>& sum) {
    using packed::Codec, quant::Family;
    const quant::Format& format = sum.launch.format();
    if (format.family == Family::kInt4) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        if (format.float16_scales) return run<NibbleCodec<Codec<Family::kInt4, T, true>>>(sum);
      }
      return run<NibbleCodec<Codec<Family::kInt4, T, false>>>(sum);
    }
    if (has_4_bits(sum.launch)) return run<NibbleCodec<Codec<Family::kMxFp4, T>>>(sum);
    if (has_line_scales(format))
      return format.e5m2 ? run<ByteCodec<T, true, true>>(sum) : run<ByteCodec<T, false, true>>(sum);
    format.e5m2 ? run<ByteCodec<T, true, false>>(sum) : run<ByteCodec<T, false, false>>(sum);
  }

  __device__ __forceinline__ static int column_of(const Launch& launch, int i) {
    return has_4_bits(launch) ? lane_index() / 4 * 4 + i : i / 2 * 16 + lane_index() / 4 * 2 + i % 2;
  }

  template <int kCount>
  __device__ __forceinline__ static void stage(const Launch& launch, const float (&p)[2][kCount],
                                               uint32_t address) {
    address += lane_index() % 4 * 2 * kStagingRowBytes + 2 * column_of(launch, 0);
    const auto for_each_row = [&](auto&& store) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const int first = i / 2 * 4 + i % 2;
        store(address + (i / 2 * 8 + i % 2) * kStagingRowBytes,
              cuda::pack_pair<T>(p[0][first], p[0][first + 2]),
              cuda::pack_pair<T>(p[1][first], p[1][first + 2]));
      }
    };
    if (has_4_bits(launch)) {
      for_each_row([](uint32_t row, uint32_t low, uint32_t high) {
        ptx::st_shared_v2(row, {__uint_as_float(low), __uint_as_float(high)});
      });
    } else {
      for_each_row([](uint32_t row, uint32_t low, uint32_t high) {
        ptx::st_shared<uint32_t>(row, low);
        ptx::st_shared<uint32_t>(row + 32, high);
      });
    }
  }

 private:
  template <typename Format, int kCount>
  __device__ __forceinline__ static void run(const Sum<kCount>& sum) {
    DgradLoop<Format, kCount>(sum).run();
  }

  __device__ __forceinline__ static bool has_4_bits(const Launch& launch) {
    return launch.step_terms == kMostStepTerms;
  }
};

}  // namespace turnout::gemm::sm90::large_packed
