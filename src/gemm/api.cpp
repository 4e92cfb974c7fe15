#include <optional>

#include "gemm/arguments.h"
#include "gemm/fallback/steps.h"
#include "gemm/select.h"
#include "turnout/gemm.h"

namespace turnout::gemm {
namespace {

// The arguments that say which rows each local group has.
class Grouping {
 public:
  // Without `group_sizes`, the groups are the `splits`, if there are any.
  template <typename Args>
  Grouping(Call& call, const Args& args, const Tensor& per_group, int64_t rows,
           const quant::QuantizedTensor* splits = nullptr) {
    if (args.group_sizes == nullptr && splits != nullptr) {
      split_offsets_ = splits->offsets;
      sizes_ = Matrix::packed(call.scratch<int64_t>(splits->parts), DType::kInt64, splits->parts, 1);
    } else {
      sizes_ = call.input(args.group_sizes, "group_sizes").expect_shape({kAnyLength}).expect_index().matrix();
    }
    offset_ = call.scalar(args.group_offset, args.group_offset_tensor, "group_offset");
    const int64_t count = per_group.size(0);
    require(count <= kMaxGroups, per_group.name(), " must have at most ", kMaxGroups, " groups, got ", count);
    check_offset(offset_.device == nullptr ? offset_.host : 0, count);
    table_ = GroupTable::carve(call, count, rows);
  }

  const GroupTable& table() const { return table_; }

  void fill(const Call& call) const {
    if (split_offsets_ != nullptr)
      for_each_item(call.queue(), sizes_.rows, SizesOfSplits{split_offsets_, sizes_.at<int64_t>(0)});
    if (call.checks_values()) check_values(call);
    fill_group_table(call.queue(), sizes_, offset_, table_);
  }

 private:
  void check_offset(int64_t offset, int64_t count) const {
    require(offset >= 0, "group_offset must not be negative, got ", offset);
    require(offset <= sizes_.rows - count, "group_sizes must cover the ", count,
            " local groups from group_offset ", offset, " on, got ", sizes_.rows, " sizes");
  }

  void check_values(const Call& call) const {
    check_offset(call.read_scalar(offset_), table_.count);
    int64_t rows_left = table_.rows;
    int64_t group = 0;
    for (const int64_t size : call.read_indices(sizes_)) {
      require(size >= 0, "group_sizes must not be negative, got ", size, " for group ", group);
      require(size <= rows_left, "group_sizes must add up to at most the ", table_.rows, " rows, got ", size,
              " for group ", group, " with ", rows_left, " rows left");
      rows_left -= size;
      ++group;
    }
  }

  const int32_t* split_offsets_ = nullptr;
  Matrix sizes_;
  DeviceScalar offset_;
  GroupTable table_;
};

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
  const Recipe recipe = read_recipe(call, args.recipe, args.seed, args.seed_tensor);
  const Grouping grouping(call, args, w, x.size(0), rows.if_quantized());
  const Kind kind = input_gradient ? Kind::kDgrad : Kind::kFprop;
  const Problem product{.kind = kind,
                        .groups = grouping.table(),
                        .a = rows.as_rows(),
                        .b = weight.as_weights(kind),
                        .out = Operand::rows(out.matrix()),
                        .epilogue = {.bias = bias.matrix(), .zero_fill = true}};
  Stage::perform(call, [&](const Stage& stage) {
    if (stage.runs()) {
      if (splits) splits->check_offsets(call);
      grouping.fill(call);
    }
    Quantizer quantizer(stage, recipe, product);
    (input_gradient ? quantizer.weights().gradients() : quantizer.weights().activations()).multiply();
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
  const Grouping grouping(call, args, grad_w ? grad_w : grad_bias, grad_out.size(0));
  const Recipe recipe = read_recipe(call, args.recipe, args.seed, args.seed_tensor);
  const GroupTable& groups = grouping.table();
  const Operand grad = Operand::rows(grad_out.matrix());
  const Problem wgrad{.kind = Kind::kWgrad,
                      .groups = groups,
                      .a = Operand::rows(x.matrix()),
                      .b = grad,
                      .out = {grad_w.stack()},
                      .epilogue = {.accumulate = args.accumulate != 0}};
  Stage::perform(call, [&](const Stage& stage) {
    if (stage.runs()) grouping.fill(call);
    if (grad_w) Quantizer(stage, recipe, wgrad).activations().gradients().multiply();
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
