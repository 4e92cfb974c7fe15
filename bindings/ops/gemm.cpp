#include "quantized.h"

namespace turnout::bindings {
namespace {

const bool kGroupedGemm = [] {
  using Args = turnout_grouped_gemm_args;
  return WithOptionalQuantized<Args, turnout_grouped_gemm, &Args::quantized_x, &Args::quantized_w>::define(
      "grouped_gemm", {"quantized_x", "quantized_w"},
      {FIELD(x), FIELD(w), FIELD(group_sizes), FIELD(bias), FIELD(group_offset), FIELD(group_offset_tensor),
       FIELD(out), recipe_field<Args>(), FIELD(input_gradient), FIELD(seed), FIELD(seed_tensor),
       FIELD(recipe_options), FIELD(allow_tf32)});
}();

const bool kGroupedGemmWeightGrad = [] {
  using Args = turnout_grouped_gemm_weight_grad_args;
  return define<Args, turnout_grouped_gemm_weight_grad>(
      "grouped_gemm_weight_grad",
      {FIELD(x), FIELD(grad_out), FIELD(group_sizes), FIELD(bias), FIELD(group_offset),
       FIELD(group_offset_tensor), FIELD(accumulate), FIELD(grad_w), FIELD(grad_bias), recipe_field<Args>(),
       FIELD(seed), FIELD(seed_tensor), FIELD(recipe_options), FIELD(allow_tf32)});
}();

}  // namespace
}  // namespace turnout::bindings
