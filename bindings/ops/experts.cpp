#include "gemm/activation.h"
#include "quantized.h"

namespace turnout::bindings {
namespace {

using Args = turnout_experts_args;

template <turnout_status (*kFunction)(const Args*, const turnout_context*)>
bool define_pass(std::string_view name, const std::vector<Field>& fields) {
  return WithOptionalQuantized<Args, kFunction, &Args::quantized_w_up, &Args::quantized_w_gate,
                               &Args::quantized_w_down>::define(name,
                                                                {"quantized_w_up", "quantized_w_gate",
                                                                 "quantized_w_down"},
                                                                fields);
}

const bool kExperts = [] {
  const std::vector<Field> fields{FIELD(x),
                                  FIELD(ids),
                                  FIELD(weights),
                                  FIELD(w_up),
                                  FIELD(w_gate),
                                  FIELD(w_down),
                                  FIELD(b_up),
                                  FIELD(b_down),
                                  FIELD(expert_offset),
                                  FIELD(expert_offset_tensor),
                                  FIELD(activation, names_in(gemm::kActivations)),
                                  FIELD(alpha),
                                  FIELD(limit),
                                  FIELD(interleaved),
                                  FIELD(weight_inputs),
                                  FIELD(batch_invariant),
                                  FIELD(preactivation),
                                  FIELD(grad_preactivation),
                                  FIELD(out),
                                  FIELD(grad_out),
                                  FIELD(grad_w_down),
                                  FIELD(grad_b_down),
                                  FIELD(grad_weights),
                                  FIELD(grad_x),
                                  FIELD(grad_w_up),
                                  FIELD(grad_w_gate),
                                  FIELD(grad_b_up),
                                  FIELD(fused_grad_b_up),
                                  FIELD(accumulate),
                                  recipe_field<Args>(),
                                  FIELD(seed),
                                  FIELD(seed_tensor),
                                  FIELD(recipe_options),
                                  FIELD(allow_tf32),
                                  FIELD(total_experts),
                                  FIELD(expert_map),
                                  FIELD(group_sizes),
                                  FIELD(row_scratch),
                                  FIELD(lora_up_a),
                                  FIELD(lora_up_b),
                                  FIELD(lora_down_a),
                                  FIELD(lora_down_b),
                                  FIELD(lora_up_scale),
                                  FIELD(lora_down_scale),
                                  FIELD(lora_up_hidden),
                                  FIELD(lora_down_hidden),
                                  FIELD(grad_lora_up_a),
                                  FIELD(grad_lora_up_b),
                                  FIELD(grad_lora_down_a),
                                  FIELD(grad_lora_down_b)};
  return define_pass<turnout_experts>("experts", fields) &&
         define_pass<turnout_experts_down_backward>("experts_down_backward", fields) &&
         define_pass<turnout_experts_up_backward>("experts_up_backward", fields) &&
         define_pass<turnout_sorted_experts>("sorted_experts", fields) &&
         define_pass<turnout_sorted_experts_down_backward>("sorted_experts_down_backward", fields) &&
         define_pass<turnout_sorted_experts_up_backward>("sorted_experts_up_backward", fields);
}();

}  // namespace
}  // namespace turnout::bindings
