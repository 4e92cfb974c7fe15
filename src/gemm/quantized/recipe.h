// A recipe, and the copies that it quantizes into scratch. Those stay valid as long as the caller's Stage.
#pragma once

#include <cstdint>

#include "core/stage.h"
#include "gemm/groups.h"
#include "quant/jobs.h"
#include "turnout/quant.h"

namespace turnout::gemm {

struct Recipe {
  turnout_recipe kind = TURNOUT_RECIPE_NONE;
  quant::Seed seed;

  explicit operator bool() const { return kind != TURNOUT_RECIPE_NONE; }
  bool scales_span_rows() const { return kind == TURNOUT_RECIPE_NVFP4 || kind == TURNOUT_RECIPE_FP8; }
  Recipe with_next_seed() const { return {kind, {seed.host + 1, seed.device, seed.dtype}}; }
};

enum class Role : uint8_t { kActivation, kWeight, kGradient };

// The copy of the weights that a product reads.
struct StoredWeights {
  quant::QuantizedTensor first;
  quant::QuantizedTensor second;  // optional: further rows of each part
  bool transposed = true;         // a part is [out, in] rather than [in, out]
  bool columnwise = false;

  bool paired() const { return second.row.present; }
  int64_t rows() const { return int64_t{first.rows} * (paired() ? 2 : 1); }

  // From the column-wise copy of [in, out]. Where its codes are transposed, it is the row-wise one of
  // [out, in].
  static StoredWeights from_columns(const quant::QuantizedTensor& tensor);
};

// Each group's rows are one split. Other rows are neither read nor written.
quant::QuantizedTensor quantize_groups(Stage& stage, const Recipe& recipe, Role role, const Matrix& rows,
                                       const GroupTable& groups, bool columnwise);

// [groups, in, out], in blocks along `in`. A `second` continues `w` along `in` or else along `out`, and the
// two are quantized as one.
StoredWeights quantize_weights(Stage& stage, const Recipe& recipe, const MatrixStack& w,
                               const MatrixStack& second, bool continues_in);

}  // namespace turnout::gemm
