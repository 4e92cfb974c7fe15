// A warp's weights in an fprop, where a column of p is a line. Lane 4g + q dequantizes piece q of lines g,
// g + 8, g + 16 and g + 24, as the kernels for few rows do.
#pragma once

#include "gemm/sm90/large_packed/main_loop.cuh"

namespace turnout::gemm::sm90::large_packed {

__device__ __forceinline__ int own_line(int i) { return lane_index() / 4 + 8 * i; }

// A *batch* is an octet of two lines: two wgmmas, for one fragment.
template <typename Format, bool kE5m2, int kCount>
class FpropLoop {
 public:
  __device__ __forceinline__ explicit FpropLoop(const Sum<kCount>& sum) : sum_(sum) { format_.e5m2 = kE5m2; }

  __device__ __forceinline__ void run() {
    const Launch& launch = sum_.launch;
    const WarpColumns columns(launch.product, sum_.tile, sum_.warp);
    const packed::WeightScales& weight = launch.scales[columns.part];
    const int first_line = launch.first_lines[columns.part];
    packed::StoredColumn<Format> stored;
    stored.load_global(weight, sum_.tile.group, first_line + columns.first + lane_index(),
                       lane_index() < columns.count);
    if constexpr (!Format::kHasMantissas)
      reader_ = {weight, sum_.tile.group, first_line + min(columns.first + own_line(0), launch.lines - 1),
                 sum_.warp * kWarpSize + own_line(0)};
    if constexpr (Format::kBits == 8 && !kE5m2) {
      sum_.template run_in_pairs<Format::kHasMantissas>(*this);
    } else {
      sum_.run_singly(*this);
    }

    const float factor = stored.factor(weight);
    float mantissas[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum_.factors[i] =
          Format::kFamily == quant::Family::kNvFp4 ? __shfl_sync(kAllLanes, factor, own_line(i)) : factor;
      if (Format::kHasMantissas) mantissas[i] = of_line(mantissa_.value(), i);
    }
    if (Format::kHasMantissas) scale_accumulators(sum_.accumulators, mantissas);
  }

  template <bool kAsks>
  __device__ __forceinline__ void look_ahead() {
    const uint32_t table = sum_.stages.scales();
    next_scale_ = ptx::ld_shared<uint32_t>(table + 4 * (sum_.warp * kWarpSize + lane_index()));
    if (!kAsks) return;
    const uint4 scales = ptx::ld_shared_v4(table + 16 * (sum_.warp / 4 * kWarpSize + lane_index()));
    bool moderate = sum_.launch.keeps_powers;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      moderate &= packed::Mantissa::is_moderate<typename Format::Value>(word_of(scales, i));
    may_keep_powers_ = __all_sync(kAllLanes, moderate);
  }
  __device__ __forceinline__ bool may_keep_powers() const { return may_keep_powers_; }

  template <bool kKeepsPowers = false>
  __device__ __forceinline__ void prepare(int step) {
    const uint32_t piece = (sum_.warp * kWarpSize * 4 + lane_index()) * packed::kPieceBytes;
    if constexpr (Format::kHasMantissas) {
      if (step % 2 == 1 || (kE5m2 && step == 0)) look_ahead<kKeepsPowers>();
      if (step % 2 == 0) take_float_scale<kKeepsPowers>(step);
    } else {
      read_scales(step);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pieces_[i] = ptx::ld_shared_v4(sum_.stages.codes() + piece + 8 * i * packed::kQuadBytes);
    dequantize<kKeepsPowers>(0);
  }

  template <bool kKeepsPowers = false>
  __device__ __forceinline__ void multiply(int step, auto&& once_started) {
    if (Format::kHasMantissas && step % 2 == 0 && rescales_) scale_accumulators(sum_.accumulators, ratios_);
    const uint64_t rows = ptx::matrix_descriptor(sum_.stages.rows(), 0);
#pragma unroll
    for (int batch = 0; batch < 2 * Format::kOctets; ++batch) {
      if (batch > 0) dequantize<kKeepsPowers>(batch);
      const auto& [low, high] = pairs_;
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        ptx::wgmma_from_registers<typename Format::Value>(sum_.accumulators[batch % 2],
                                                          {low[i], high[i], low[i + 1], high[i + 1]},
                                                          rows_at(rows, batch / 2 * 2 + i / 2));
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (batch == 0) once_started();
    }
  }

 private:
  // Lane 4g + i looks after the float32 scales of line g + 8i.
  template <typename Value>
  __device__ __forceinline__ static Value of_line(Value value, int i) {
    return __shfl_sync(kAllLanes, value, i, 4);
  }

  template <bool kKeepsPowers>
  __device__ __forceinline__ void take_float_scale(int step) {
    const packed::Terms terms = Format::terms_of({next_scale_}, format_, 0);
    const float ratio = mantissa_.move_to(next_scale_, kKeepsPowers);
    rescales_ = __any_sync(kAllLanes, ratio != 1 && step > 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!kKeepsPowers)
        terms_[i] = {of_line(terms.multiplier, i), Format::kHasSecond ? of_line(terms.second, i) : 0};
      ratios_[i] = of_line(ratio, i);
    }
  }

  __device__ __forceinline__ void read_scales(int step) {
    bool unusual = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales_[i] = reader_.read(sum_.launch.scales[0], sum_.stages.scales(), step, 0, 8 * i);
      terms_[i] = Format::terms_of(scales_[i], format_, 0);
      unusual |= Format::is_unusual(scales_[i], format_);
    }
    unusual_ = Format::kFamily == quant::Family::kMxFp4 && __any_sync(kAllLanes, unusual);
  }

  template <bool kKeepsPowers>
  __device__ __forceinline__ void dequantize(int batch) {
    const int octet = batch / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = batch % 2 * 2 + i;
      const uint4& piece = pieces_[line];
      if constexpr (Format::kBits == 4) {
        Format::dequantize(piece, octet, scales_[line], format_, pairs_[i]);
      } else if constexpr (kKeepsPowers) {
        Format::convert(piece, octet, pairs_[i]);
      } else {  // Mending is at most one product here, which costs no more than asking whether to.
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t word = word_of(piece, 2 * octet + j / 2);
          pairs_[i][j] =
              Format::mend(Format::dequantize(word, j % 2, terms_[line]), word, j % 2, terms_[line], format_);
        }
      }
    }
    if (unusual_) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int line = batch % 2 * 2 + i;
        Format::mend(pieces_[line], octet, scales_[line], format_, pairs_[i]);
      }
    }
    ptx::pin(pairs_[0]);
    ptx::pin(pairs_[1]);
  }

  const Sum<kCount>& sum_;
  quant::Format format_ = sum_.launch.format();
  packed::ScaleReader<Format, StepScales, Format::kQuadElements> reader_;
  uint4 pieces_[4];
  packed::StoredScales scales_[4] = {};
  packed::Terms terms_[4] = {};  // of 8-bit codes
  uint32_t pairs_[2][4];         // of the next batch
  bool unusual_ = false;
  uint32_t next_scale_ = 0;
  bool may_keep_powers_ = false;
  packed::Mantissa mantissa_;
  float ratios_[4] = {};
  bool rescales_ = false;
};

template <typename T>
struct Fprop {
  template <int kCount>
  struct Loops {
    template <typename Format>
    struct For {
      __device__ __forceinline__ explicit For(const Sum<kCount>& sum) : sum(sum) {}
      __device__ __forceinline__ void run() const {
        if (Format::kBits == 8 && sum.launch.format().e5m2)
          return FpropLoop<Format, Format::kBits == 8, kCount>(sum).run();
        FpropLoop<Format, false, kCount>(sum).run();
      }
      const Sum<kCount>& sum;
    };
  };

  template <int kCount>
  __device__ __forceinline__ static void add_up(const Sum<kCount>& sum) {
    packed::run_with_codec<Loops<kCount>::template For, T>(sum.launch.format(), sum);
  }

  __device__ __forceinline__ static int column_of(const Launch& /*launch*/, int i) { return own_line(i); }

  template <int kCount>
  __device__ __forceinline__ static void stage(const Launch& /*launch*/, const float (&p)[2][kCount],
                                               uint32_t address) {
    address += lane_index() % 8 * kStagingRowBytes + lane_index() / 8 * 16;
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const auto rows_of = [&](int i) {
        return cuda::pack_pair<T>(p[i / 2][4 * j + i % 2 * 2], p[i / 2][4 * j + i % 2 * 2 + 1]);
      };
      ptx::stmatrix_x4<true>(address + 8 * j * kStagingRowBytes, rows_of(0), rows_of(1), rows_of(2),
                             rows_of(3));
    }
  }
};

}  // namespace turnout::gemm::sm90::large_packed
