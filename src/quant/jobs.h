// The checked work that api.cpp hands to a backend.
#pragma once

#include <cfloat>
#include <cstdint>
#include <span>

#include "core/queue.h"
#include "quant/layout.h"
#include "quant/random.h"
#include "quant/scaling.h"

namespace turnout::quant {

inline constexpr int kMaxSplits = 8192;
// A host list travels as a kernel's parameter, of at most 32 KiB less a few bytes.
inline constexpr int kMaxHostSplits = 4096;

struct Rounding {
  ScaleRule rule = ScaleRule::kUp;
  bool pow2 = false;
  bool stochastic = false;
  float on_overflow = 0;  // see fp8_scale
  Seed seed;
  // Keeps an infinity or NaN that the codes would lose, in a float32 scale that is not finite. A recipe needs
  // that, or loss scaling would never see an overflow.
  bool keeps_faults = false;
};

// Block scaling takes the input type's largest value. No float16 is small enough to need it.
inline float multiplier_on_overflow(const Format& format, DType input) {
  return format.blocking != Blocking::kPart && input == DType::kBFloat16 ? to_float(BFloat16{0x7F7F})
                                                                         : FLT_MAX;
}

// Where the format needs a part's amax, each copy's `global` is contiguous room for it.
struct QuantizeJob {
  MatrixStack x;
  QuantizedTensor out;
  Rounding rounding;
  Part* part_of_band = nullptr;  // scratch, for splits on the GPU

  // The rest is for products.
  const int32_t* order = nullptr;  // optional: row r of the splits is row order[r] / k of x
  int32_t k = 1;
  // Or else [rows of x, k], for MXFP8's `rounded_rows` alone and without splits: the rows of it that each row
  // of x goes to, or -1.
  const int32_t* positions = nullptr;
  // Optional, for all the MXFP8 or NVFP4 copies of bfloat16 values. In place of a copy's codes and their
  // scales, the job writes what an exact DequantizeJob would make of them, `as_stored` with the Hadamard
  // transform. The rows are aligned to 16 bytes, and may be written up to the next multiple of those.
  MatrixStack rounded_rows;
  MatrixStack rounded_columns;
  // Optional scratch [rows of x] for the GPU, where gathered splits need their amax and have no transform.
  uint32_t* token_amaxes = nullptr;
  // Optional scratch [parts + 1], with which the GPU measures and rounds NVFP4 in one kernel: a count for
  // each part, and then that of the blocks that have started. Not for gathered rows.
  uint32_t* measured_tiles = nullptr;

  TURNOUT_HOST_DEVICE int32_t source_row(int32_t row) const {
    return static_cast<int32_t>(static_cast<uint32_t>(order[row]) / k);
  }

  TURNOUT_HOST_DEVICE bool rounds() const { return rounded_rows || rounded_columns; }

  // The tile's part of a rounded copy.
  TURNOUT_HOST_DEVICE Matrix rounded_tile(const Tile& tile, bool columnwise) const {
    const bool in_bands = columnwise && out.hadamard;
    Part part = tile.part;
    if (in_bands) part.first_row = part.first_band * kTileSide;
    Matrix to = QuantizedTensor::values_of(columnwise ? rounded_columns : rounded_rows, part);
    to.data = to.at<BFloat16>(tile.row, tile.col);
    to.rows = in_bands ? padded(tile.rows(), kRunLength) : tile.rows();
    to.cols = min_of(out.cols - tile.col, int{kTileSide});
    return to;
  }

  // Calls store(row) wherever a line of the tile goes in `rounded_rows`, counting from the tile's own first
  // row.
  template <typename Store>
  TURNOUT_HOST_DEVICE void for_each_place(const Tile& tile, int line, Store&& store) const {
    if (line >= tile.rows()) return;
    if (positions == nullptr) return store(line);
    const int32_t* places = positions + int64_t{tile.row + line} * k;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < k; ++i) {
      if (places[i] >= 0) store(places[i] - tile.row);
    }
  }

  // FP8 has a code for NaN, but NVFP4 has only its amax.
  TURNOUT_HOST_DEVICE bool amax_keeps_nans() const {
    return rounding.keeps_faults && out.format.family == Family::kNvFp4;
  }
};

struct DequantizeJob {
  QuantizedTensor from;
  bool columnwise = false;
  MatrixStack out;

  // The rest is for products.
  bool zero_fill = true;                  // of the rows after the last split
  const int32_t* wanted_parts = nullptr;  // optional [parts]: where it is 0, nothing is written
  // Leaves out the float32 scales, so that bfloat16 holds the values exactly.
  bool exact = false;
  const int32_t* exact_parts = nullptr;  // optional [parts]: where it is 0, they are applied after all
  // For the column-wise copy of NVFP4 splits, to bfloat16: keeps the Hadamard transform, and with it each
  // split's padding to whole runs. Band i goes to the rows of `out` from 128 i on.
  bool as_stored = false;

  TURNOUT_HOST_DEVICE bool is_exact(const Part& part) const {
    return exact && (exact_parts == nullptr || exact_parts[part.index] != 0);
  }

  // A part as `out` holds it.
  TURNOUT_HOST_DEVICE Part written(const Part& part) const {
    if (part.rows == 0 || (wanted_parts != nullptr && wanted_parts[part.index] == 0)) return {};
    if (!as_stored) return part;
    return {part.index, part.first_band * kTileSide, padded(part.rows, kRunLength), part.first_band};
  }
};

// `to` has one copy, with scales and no codes.
struct ConvertJob {
  QuantizedTensor from;
  QuantizedTensor to;
  bool columnwise = false;
};

// Writes out.offsets.
void fill_offsets_on_cpu(std::span<const int64_t> sizes, const QuantizedTensor& out);
void fill_offsets_on_gpu(void* stream, std::span<const int64_t> host_sizes, const QuantizedTensor& out);
void fill_offsets_on_gpu(void* stream, const Matrix& sizes, const QuantizedTensor& out);

void run_on_cpu(const QuantizeJob& job);
void run_on_cpu(const DequantizeJob& job);
void run_on_cpu(const ConvertJob& job);
void run_on_gpu(void* stream, const QuantizeJob& job);
void run_on_gpu(void* stream, const DequantizeJob& job);
void run_on_gpu(void* stream, const ConvertJob& job);

template <typename Job>
  requires requires(const Job& job) { run_on_cpu(job); }
void run(const Queue& queue, const Job& job) {
  queue.run([&] { run_on_cpu(job); }, [&] { run_on_gpu(queue.stream, job); });
}

// What run_on_gpu does for a format that is_for_weights().
void quantize_weights_on_gpu(void* stream, const QuantizeJob& job);

// What it does for a job that rounds(), once the parts have been measured, unless there are `measured_tiles`.
void round_on_gpu(void* stream, const QuantizeJob& job, bool aligned);

// Writes what no tile will: each part's starting amax, the gaps of splits and, if given, a job's scratch.
void prepare_on_gpu(void* stream, const QuantizedTensor& out, Part* part_of_band,
                    uint32_t* measured_tiles = nullptr);

// What a part has until a tile of it says otherwise.
TURNOUT_HOST_DEVICE void reset_part(const QuantizedTensor& out, int part, bool columnwise) {
  const Copy& copy = out.copy(columnwise);
  if (!copy.present || !copy.global) return;
  *copy.global.at<float>(part) = 0;
  if (out.format.scales_whole_parts()) *copy.scales[part].at<float>(0) = 1;
}

}  // namespace turnout::quant
