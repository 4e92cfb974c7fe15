// Checks a turnout_quantized and turns it into the view that backends take. Any operation with a quantized
// argument starts here.
#pragma once

#include "core/call.h"
#include "quant/layout.h"
#include "quant/random.h"
#include "turnout/quant.h"

namespace turnout::quant {

inline constexpr int64_t kMaxLength = int64_t{1} << 30;

Seed read_seed(Call& call, uint64_t host, const DLTensor* device);

enum class Access : uint8_t { kRead, kWrite };

class Descriptor {
 public:
  Descriptor(Call& call, const turnout_quantized* given, const char* name, Access access);

  const QuantizedTensor& tensor() const { return tensor_; }
  turnout_arrangement arrangement() const { return fields_.arrangement; }
  bool transposed() const { return fields_.transposed != 0; }

  // Checks that `values` has the shape that the tensor stands for, and views its parts as they are stored.
  MatrixStack arrange_values(const Tensor& values) const;
  // Checks a buffer that is to receive a copy's scales.
  MatrixStack arrange_scale_output(const Tensor& scales, bool columnwise) const;
  // After Call::ready(): where the call checks values, that the offsets are those of some sizes.
  void check_offsets(const Call& call) const;

 private:
  void read_layout();
  void read_offsets(Call& call);
  Copy read_copy(Call& call, bool columnwise) const;
  void read_global(Call& call, bool columnwise, Copy& copy) const;
  void read_zero_points(Call& call);
  Tensor take(Call& call, const DLTensor* buffer, const char* name) const;
  bool has_batches() const;
  MatrixStack like_values(const Tensor& buffer, int64_t rows, int64_t cols) const;
  MatrixStack part_after_part(const Tensor& buffer, int64_t rows, int64_t cols) const;
  MatrixStack in_bands(const Tensor& buffer, int64_t band_size) const;
  MatrixStack arrange_codes(const Tensor& codes, bool columnwise) const;
  MatrixStack arrange_scales(const Tensor& scales, bool columnwise, Access access) const;

  turnout_quantized fields_{};
  Access access_;
  QuantizedTensor tensor_;
};

}  // namespace turnout::quant
