#include <optional>

#include "gemm/arguments.h"
#include "gemm/grouping.h"
#include "gemm/select.h"
#include "turnout/gemm.h"

namespace turnout::gemm {
namespace {

Grouping::Offset group_offset(Call& call, const auto& args) {
  return {call.scalar(args.group_offset, args.group_offset_tensor, "group_offset"), "group_offset"};
}

// The type that a quantized x stands for: that of w, unless w is quantized too.
DType type_of_quantized_x(Call& call, const turnout_grouped_gemm_args& args) {
  if (args.quantized_x == nullptr || args.w == nullptr) return DType::kBFloat16;
  return call.input(args.w, "w").expect_float().dtype();
}

void grouped_gemm(Call& call, const turnout_grouped_gemm_args& args) {
  const bool input_gradient = args.input_gradient != 0;
  std::optional<quant::Descriptor> splits;
  const OperandArgument rows = read_splits(call, {args.x, args.quantized_x, "x", "quantized_x"},
                                           type_of_quantized_x(call, args), splits);
  const Tensor& x = rows.tensor.expect_shape({kAnyLength, kAnyLength}).expect_float();
  const OperandArgument weight =
      read_weight(call, {args.w, args.quantized_w, "w", "quantized_w"}, x.dtype(), input_gradient);
  const Tensor& w = weight.tensor.expect_shape({kAnyLength, x.size(1), kAnyLength}).expect_dtype_of(x);
  const Tensor bias =
      call.optional_input(args.bias, "bias").expect_shape({w.size(0), w.size(2)}).expect_float();
  const Tensor out = call.output(args.out, "out").expect_shape({x.size(0), w.size(2)}).expect_float();
  x.expect_int32_lengths();
  w.expect_int32_lengths();
  const Recipe recipe = read_recipe(call, args.recipe, args.recipe_options, args.seed, args.seed_tensor);
  const Grouping grouping(call, args.group_sizes, group_offset(call, args), w, x.size(0),
                          rows.if_quantized());
  const Kind kind = input_gradient ? Kind::kDgrad : Kind::kFprop;
  const Problem product{.kind = kind,
                        .groups = grouping.table(),
                        .a = rows.as_rows(),
                        .b = weight.as_weights(kind),
                        .out = Operand::rows(out.matrix()),
                        .epilogue = {.bias = bias.matrix(), .zero_fill = true},
                        .allow_tf32 = args.allow_tf32 != 0};
  Stage::perform(call, [&](const Stage& stage) {
    if (stage.runs()) {
      if (splits) splits->check_offsets(call);
      grouping.fill(call);
    }
    run_by_recipe(stage, recipe, product);
  });
}

void grouped_gemm_weight_grad(Call& call, const turnout_grouped_gemm_weight_grad_args& args) {
  require(args.bias == nullptr, "bias must be left out, since the weight gradient has no rows to add it to");
  require(args.grad_w != nullptr || args.grad_bias != nullptr,
          "grad_w or grad_bias is required, got neither");
  const Tensor grad_out = call.input(args.grad_out, "grad_out").expect_shape({kAnyLength, kAnyLength});
  grad_out.expect_float().expect_int32_lengths();
  const Tensor x = args.grad_w != nullptr ? call.input(args.x, "x") : call.optional_input(args.x, "x");
  x.expect_shape({grad_out.size(0), kAnyLength}).expect_dtype_of(grad_out).expect_int32_lengths();
  const Tensor grad_w = call.optional_output(args.grad_w, "grad_w").expect_float();
  grad_w.expect_shape({kAnyLength, x.size(1), grad_out.size(1)});
  if (args.accumulate != 0) grad_w.expect_dtype({DType::kFloat32});
  const Tensor grad_bias = call.optional_output(args.grad_bias, "grad_bias").expect_float();
  grad_bias.expect_shape({grad_w ? grad_w.size(0) : kAnyLength, grad_out.size(1)});
  const Grouping grouping(call, args.group_sizes, group_offset(call, args), grad_w ? grad_w : grad_bias,
                          grad_out.size(0));
  const Recipe recipe = read_recipe(call, args.recipe, args.recipe_options, args.seed, args.seed_tensor);
  const GroupTable& groups = grouping.table();
  const Operand grad = Operand::rows(grad_out.matrix());
  const Problem wgrad{.kind = Kind::kWgrad,
                      .groups = groups,
                      .a = Operand::rows(x.matrix()),
                      .b = grad,
                      .out = {grad_w.stack()},
                      .epilogue = {.accumulate = args.accumulate != 0},
                      .allow_tf32 = args.allow_tf32 != 0};
  Stage::perform(call, [&](const Stage& stage) {
    if (stage.runs()) grouping.fill(call);
    if (grad_w) run_by_recipe(stage, recipe, wgrad);
    if (grad_bias)
      run(stage,
          {.kind = Kind::kBgrad, .groups = groups, .a = grad, .out = Operand::rows(grad_bias.matrix())});
  });
}

}  // namespace
}  // namespace turnout::gemm

turnout_status turnout_grouped_gemm(const turnout_grouped_gemm_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_grouped_gemm", args, context, turnout::gemm::grouped_gemm);
}

turnout_status turnout_grouped_gemm_weight_grad(const turnout_grouped_gemm_weight_grad_args* args,
                                                const turnout_context* context) {
  return turnout::run_call("turnout_grouped_gemm_weight_grad", args, context,
                           turnout::gemm::grouped_gemm_weight_grad);
}
