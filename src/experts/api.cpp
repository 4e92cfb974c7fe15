#include <cmath>
#include <optional>

#include "dispatch/arguments.h"
#include "experts/fp8_passes.h"
#include "experts/layer.h"
#include "gemm/groups.h"
#include "gemm/select.h"
#include "turnout/experts.h"

namespace turnout::experts {
namespace {

using Args = turnout_experts_args;
using gemm::kActivations;

gemm::Activation read_activation(const Args& args) {
  const auto index = bit_cast<uint32_t>(args.activation);
  require(index < kActivations.size(), "activation must be a turnout_activation, got ", index);
  const char* name = kActivations[index].name;
  gemm::Activation activation = kActivations[index].defaults;
  if (args.alpha != 0) {
    require(index == TURNOUT_ACTIVATION_SWIGLU_OAI, "alpha applies only to swiglu_oai, got ", args.alpha,
            " with ", name);
    require(args.alpha > 0 && std::isfinite(args.alpha), "alpha must be positive and finite, got ",
            args.alpha);
    activation.alpha = args.alpha;
  }
  if (args.limit != 0) {
    require(activation.gated, "limit applies only to gated activations, got ", args.limit, " with ", name);
    require(args.limit > 0, "limit must be positive, got ", args.limit);
    activation.limit = args.limit;
    activation.is_plain = false;
  }
  activation.interleaved = args.interleaved != 0;
  require(activation.gated || !activation.interleaved, "interleaved applies only to gated activations, got ",
          name);
  const bool paired = args.w_gate != nullptr || args.quantized_w_gate != nullptr;
  require(activation.gated || !paired, "w_gate applies only to gated activations, got ", name);
  require(!activation.interleaved || !paired, "interleaved needs gate and up in one weight, got a pair");
  return activation;
}

// Under a recipe a weight may come in both forms, and the quantized one then holds a pair's gate too.
gemm::OperandArgument read_weight(Call& call, const Layer& layer, const gemm::OperandFields& fields,
                                  bool paired) {
  if (!layer.recipe || fields.tensor == nullptr || fields.quantized == nullptr)
    return gemm::read_weight(call, fields, layer.x.dtype());
  const Tensor w = call.input(fields.tensor, fields.name).expect_shape({kAnyLength, kAnyLength, kAnyLength});
  w.expect_int32_lengths();
  return {.tensor = w,
          .ready = gemm::read_ready_weight(call, fields, layer.recipe,
                                           {w.size(0), w.size(1), w.size(2) * (paired ? 2 : 1)})};
}

void read_weights(Call& call, const Args& args, Layer& layer) {
  const Tensor& x = layer.x;
  const int64_t d = layer.hidden_size();
  layer.w_down =
      read_weight(call, layer, {args.w_down, args.quantized_w_down, "w_down", "quantized_w_down"}, false);
  const Tensor& down = layer.w_down.tensor.expect_shape({kAnyLength, kAnyLength, d}).expect_dtype_of(x);
  const int64_t experts = down.size(0);
  require(experts <= gemm::kMaxGroups, "w_down must have at most ", gemm::kMaxGroups, " experts, got ",
          experts);
  require(layer.expert_width() < (1 << 30), "w_down must have fewer than 2^30 rows, got ", down);

  const gemm::OperandFields gate{args.w_gate, args.quantized_w_gate, "w_gate", "quantized_w_gate"};
  layer.w_up = read_weight(call, layer, {args.w_up, args.quantized_w_up, "w_up", "quantized_w_up"},
                           static_cast<bool>(gate));
  layer.w_up.tensor.expect_dtype_of(x).expect_shape(
      {experts, d, gate ? layer.expert_width() : layer.preactivation_width()});
  if (!gate) return;
  layer.w_gate = gemm::read_weight(call, gate, x.dtype());
  layer.w_gate.tensor.expect_shape_of(layer.w_up.tensor).expect_dtype_of(x);
  const auto format_of = [](const gemm::OperandArgument& w) {
    return w.quantized ? std::optional(w.quantized->format) : std::nullopt;
  };
  require(format_of(layer.w_gate) == format_of(layer.w_up),
          "w_gate and w_up must be quantized to one format and block, or both not at all, got two kinds");
}

// Which rows each expert gets, and their routing weights.
void read_slots(Call& call, const Args& args, Layer& layer) {
  require(args.group_sizes == nullptr, "group_sizes is for sorted rows, and must be left out beside ids");
  layer.ids = dispatch::read_slot_table(call, args.ids, "ids", layer.x.size(0));
  layer.weights = call.input(args.weights, "weights").expect_shape_of(layer.ids).expect_any_float();
  layer.expert_map =
      call.optional_input(args.expert_map, "expert_map").expect_shape({kAnyLength}).expect_index();
  if (!layer.expert_map) return;
  require(args.expert_offset == 0 && args.expert_offset_tensor == nullptr,
          "one of expert_map and expert_offset must be left out, got both");
  require(layer.expert_map.size(0) > 0,
          "expert_map must have an entry for each of the layer's experts, got none");
}

void read_sorted_rows(Call& call, const Args& args, Layer& layer) {
  require(args.ids == nullptr && args.expert_map == nullptr, args.ids != nullptr ? "ids" : "expert_map",
          " must be left out, since sorted rows have no ids");
  const int64_t rows = layer.x.size(0);
  layer.weights = call.optional_input(args.weights, "weights").expect_shape({rows}).expect_any_float();
  layer.grouping.emplace(call, args.group_sizes, gemm::Grouping::Offset{layer.expert_offset, "expert_offset"},
                         layer.w_down.tensor, rows);
}

// An adapter's fields of the arguments.
struct AdapterFields {
  struct Field {
    const DLTensor* Args::* tensor;
    const char* name;
  };

  Field a;
  Field b;
  Field hidden;
  Field grad_a;
  Field grad_b;
  float Args::* scale;
  const char* scale_name;
};

constexpr AdapterFields kLoraUp{{&Args::lora_up_a, "lora_up_a"},
                                {&Args::lora_up_b, "lora_up_b"},
                                {&Args::lora_up_hidden, "lora_up_hidden"},
                                {&Args::grad_lora_up_a, "grad_lora_up_a"},
                                {&Args::grad_lora_up_b, "grad_lora_up_b"},
                                &Args::lora_up_scale,
                                "lora_up_scale"};
constexpr AdapterFields kLoraDown{{&Args::lora_down_a, "lora_down_a"},
                                  {&Args::lora_down_b, "lora_down_b"},
                                  {&Args::lora_down_hidden, "lora_down_hidden"},
                                  {&Args::grad_lora_down_a, "grad_lora_down_a"},
                                  {&Args::grad_lora_down_b, "grad_lora_down_b"},
                                  &Args::lora_down_scale,
                                  "lora_down_scale"};

Adapter read_adapter(Call& call, const Layer& layer, const AdapterFields& fields, int64_t in, int64_t out) {
  const Args& args = layer.options;
  if (args.*fields.a.tensor == nullptr && args.*fields.b.tensor == nullptr) return {};
  const Tensor a = call.input(args.*fields.a.tensor, fields.a.name)
                       .expect_shape({layer.num_experts(), in, kAnyLength})
                       .expect_float();
  const int64_t rank = a.size(2);
  require(rank >= 1 && rank <= kMaxRank, a.name(), " must have a rank from 1 to ", kMaxRank, ", got ", a);
  const Tensor b = call.input(args.*fields.b.tensor, fields.b.name)
                       .expect_shape({layer.num_experts(), rank, out})
                       .expect_float();
  const float scale = args.*fields.scale;
  require(std::isfinite(scale), fields.scale_name, " must be finite, got ", scale);
  if (const auto& rules = layer.recipe.rules)
    fail(TURNOUT_INVALID_VALUE, "recipe must be left out beside ", a.name(), ", got ", rules->name);
  return {a, b, bit_cast<uint32_t>(scale) == 0 ? 1.0F : scale};
}

Tensor read_row_scratch(Call& call, const Layer& layer) {
  const Tensor rows = call.optional_output(layer.options.row_scratch, "row_scratch")
                          .expect_shape({layer.rows(), kAnyLength})
                          .expect_dtype_of(layer.x)
                          .expect_contiguous();
  if (rows)
    require(rows.size(1) >= 1 && rows.size(1) <= layer.hidden_size(), "row_scratch must have from 1 to ",
            layer.hidden_size(), " columns, got ", rows.size(1));
  return rows;
}

template <bool kSorted>
Layer read_layer(Call& call, const Args& args) {
  Layer layer{.options = args,
              .x = dispatch::read_rows(call, args.x, "x").expect_float(),
              .activation = read_activation(args)};
  const Tensor& x = layer.x;
  if (!kSorted) read_slots(call, args, layer);
  layer.expert_offset = call.scalar(args.expert_offset, args.expert_offset_tensor, "expert_offset");

  layer.recipe = gemm::read_recipe(call, args.recipe, args.recipe_options, args.seed, args.seed_tensor);
  if (const auto& rules = layer.recipe.rules; rules && args.batch_invariant != 0)
    require(!rules->rows.needs_part_amax(),
            "batch_invariant needs a recipe whose scales do not span tokens, got ", rules->name);
  read_weights(call, args, layer);
  if (kSorted) read_sorted_rows(call, args, layer);

  const int64_t experts = layer.num_experts();
  require(args.total_experts == 0 || (args.total_experts >= experts && args.total_experts <= INT32_MAX),
          "total_experts must be at least the ", experts, " local ones and below 2^31, got ",
          args.total_experts);
  // A buffer of sorted rows holds those of the groups that `group_sizes` names, however large the layer.
  layer.all_experts = layer.grouping ? layer.grouping->all_groups() : args.total_experts;
  if (layer.all_experts == 0 && layer.expert_map) layer.all_experts = layer.expert_map.size(0);
  const int64_t d = layer.hidden_size();
  const int64_t h = layer.preactivation_width();
  layer.b_up = call.optional_input(args.b_up, "b_up").expect_shape({experts, h}).expect_dtype_of(x);
  layer.b_down = call.optional_input(args.b_down, "b_down").expect_shape({experts, d}).expect_dtype_of(x);
  layer.lora_up = read_adapter(call, layer, kLoraUp, d, h);
  layer.lora_down = read_adapter(call, layer, kLoraDown, layer.expert_width(), d);
  layer.row_scratch = read_row_scratch(call, layer);
  return layer;
}

bool is_of_fused_fp8(const Tensor& preactivations) {
  return preactivations && preactivations.dtype() == DType::kUInt8;
}

Tensor expect_preactivations(const Tensor& tensor, const Layer& layer) {
  const int64_t width = layer.preactivation_width();
  if (!is_of_fused_fp8(tensor)) return tensor.expect_shape({layer.rows(), width}).expect_dtype_of(layer.x);
  const char* need = fp8::unmet_need(layer, true);
  require(need == nullptr, "a uint8 ", tensor.name(), " needs ", need != nullptr ? need : "",
          ", got another layer");
  tensor.expect_shape({layer.rows(), TURNOUT_FP8_PREACTIVATION_BYTES(width)}).expect_contiguous();
  require(tensor.numel() == 0 || reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0, tensor.name(),
          " must be aligned to 16 bytes, got address ", tensor.data());
  return tensor;
}

Tensor read_gradient(Call& call, const DLTensor* gradient, const char* name, const Tensor& of) {
  const Tensor tensor = call.optional_output(gradient, name);
  require(!tensor || of, name, " needs the tensor that it is the gradient of, got none");
  return tensor.expect_shape_of(of).expect_float();
}

Tensor read_gradient(Call& call, const DLTensor* gradient, const char* name, const gemm::OperandArgument& of,
                     bool accumulate) {
  require(gradient == nullptr || !of.quantized, name, " must be left out, since its weight is quantized");
  if (accumulate) call.optional_output(gradient, name).expect_dtype({DType::kFloat32});
  return read_gradient(call, gradient, name, of.tensor);
}

Tensor read_weights_gradient(Call& call, const Args& args, const Layer& layer) {
  require(args.grad_weights == nullptr || layer.weights,
          "grad_weights needs the tensor that it is the gradient of, got none");
  return call.optional_output(args.grad_weights, "grad_weights")
      .expect_shape_of(layer.weights)
      .expect_any_float();
}

void set_hidden(Adapter& adapter, const Layer& layer, const Tensor& hidden) {
  if (!hidden) return;
  require(static_cast<bool>(adapter), hidden.name(), " needs its adapter, got none");
  adapter.hidden =
      hidden.expect_shape({layer.rows(), adapter.padded_rank()}).expect_dtype_of(layer.x).expect_contiguous();
  require(hidden.numel() == 0 || hidden.matrix().rows_aligned(), hidden.name(),
          " must be aligned to 16 bytes, got address ", hidden.data());
}

void read_adapter_output(Call& call, const Layer& layer, const AdapterFields& fields, Adapter& adapter) {
  set_hidden(adapter, layer, call.optional_output(layer.options.*fields.hidden.tensor, fields.hidden.name));
}

void read_adapter_gradients(Call& call, const Layer& layer, const AdapterFields& fields, Adapter& adapter) {
  const Args& args = layer.options;
  adapter.grad_a = read_gradient(call, args.*fields.grad_a.tensor, fields.grad_a.name, adapter.a);
  adapter.grad_b = read_gradient(call, args.*fields.grad_b.tensor, fields.grad_b.name, adapter.b);
  if (adapter.grad_b) set_hidden(adapter, layer, call.input(args.*fields.hidden.tensor, fields.hidden.name));
}

// A few tokens through FP8 weights, whose recipe has only the activations left to quantize.
bool decodes_rounded_rows(const Call& call, const Layer& layer) {
  const auto is_fp8 = [](const gemm::OperandArgument& weight) {
    return weight.quantized && weight.quantized->format.has_float_scales();
  };
  const auto& rules = layer.recipe.rules;
  const gemm::GroupTable groups{.count = layer.num_experts(),
                                .rows = static_cast<int32_t>(layer.rows()),
                                .all_groups = layer.all_experts};
  return rules && rules->rows.has_float_blocks() && rules->pow2 && layer.x.dtype() == DType::kBFloat16 &&
         is_fp8(layer.w_up) && is_fp8(layer.w_down) && layer.options.batch_invariant == 0 &&
         gemm::rounds_rows_in_loader(call.queue(), groups);
}

template <bool kSorted>
void call_forward(Call& call, const Args& args) {
  Layer layer = read_layer<kSorted>(call, args);
  read_adapter_output(call, layer, kLoraUp, layer.lora_up);
  read_adapter_output(call, layer, kLoraDown, layer.lora_down);
  const Tensor preactivation =
      expect_preactivations(call.optional_output(args.preactivation, "preactivation"), layer);
  layer.rounds_rows = !preactivation && decodes_rounded_rows(call, layer);
  if (layer.rounds_rows) layer.recipe = {};
  const bool fused =
      preactivation ? is_of_fused_fp8(preactivation) : fp8::unmet_need(layer, false) == nullptr;
  (fused ? fp8::forward : forward)(
      call, layer, preactivation,
      call.output(args.out, "out").expect_shape_of(layer.x).expect_dtype_of(layer.x));
}

template <bool kSorted>
void call_down_backward(Call& call, const Args& args) {
  Layer layer = read_layer<kSorted>(call, args);
  read_adapter_gradients(call, layer, kLoraDown, layer.lora_down);
  const Tensor preactivation = expect_preactivations(call.input(args.preactivation, "preactivation"), layer);
  const Tensor grad_out =
      call.input(args.grad_out, "grad_out").expect_shape_of(layer.x).expect_dtype_of(layer.x);
  const bool accumulate = args.accumulate != 0;
  const bool fused = is_of_fused_fp8(preactivation);
  const Tensor gradient = expect_preactivations(
      call.optional_output(args.grad_preactivation, "grad_preactivation").expect_dtype_of(preactivation),
      layer);
  require(!fused || !gradient || args.preactivation->data == nullptr || gradient.numel() == 0 ||
              gradient.data() != preactivation.data(),
          "a uint8 grad_preactivation must be a buffer of its own, got that of preactivation");
  require(fused || args.fused_grad_b_up == nullptr,
          "fused_grad_b_up needs a uint8 preactivation (otherwise the up half writes grad_b_up), got ",
          preactivation);
  (fused ? fp8::down_backward : down_backward)(
      call, layer, preactivation, grad_out,
      {gradient, read_gradient(call, args.grad_w_down, "grad_w_down", layer.w_down, accumulate),
       read_gradient(call, args.grad_b_down, "grad_b_down", layer.b_down),
       read_gradient(call, args.fused_grad_b_up, "fused_grad_b_up", layer.b_up),
       layer.weighs_inputs() ? Tensor() : read_weights_gradient(call, args, layer), accumulate});
}

template <bool kSorted>
void call_up_backward(Call& call, const Args& args) {
  Layer layer = read_layer<kSorted>(call, args);
  read_adapter_gradients(call, layer, kLoraUp, layer.lora_up);
  const bool accumulate = args.accumulate != 0;
  const Tensor gradient =
      expect_preactivations(call.input(args.grad_preactivation, "grad_preactivation"), layer);
  const bool fused = is_of_fused_fp8(gradient);
  require(!fused || args.grad_b_up == nullptr,
          "grad_b_up must be left out beside a uint8 grad_preactivation (the down half writes "
          "fused_grad_b_up), got both");
  (fused ? fp8::up_backward : up_backward)(
      call, layer, gradient,
      {read_gradient(call, args.grad_x, "grad_x", layer.x).expect_dtype_of(layer.x),
       read_gradient(call, args.grad_w_up, "grad_w_up", layer.w_up, accumulate),
       read_gradient(call, args.grad_w_gate, "grad_w_gate", layer.w_gate, accumulate),
       read_gradient(call, args.grad_b_up, "grad_b_up", layer.b_up),
       layer.weighs_inputs() ? read_weights_gradient(call, args, layer) : Tensor(), accumulate});
}

}  // namespace
}  // namespace turnout::experts

turnout_status turnout_experts(const turnout_experts_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_experts", args, context, turnout::experts::call_forward<false>);
}

turnout_status turnout_experts_down_backward(const turnout_experts_args* args,
                                             const turnout_context* context) {
  return turnout::run_call("turnout_experts_down_backward", args, context,
                           turnout::experts::call_down_backward<false>);
}

turnout_status turnout_experts_up_backward(const turnout_experts_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_experts_up_backward", args, context,
                           turnout::experts::call_up_backward<false>);
}

turnout_status turnout_sorted_experts(const turnout_experts_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_sorted_experts", args, context, turnout::experts::call_forward<true>);
}

turnout_status turnout_sorted_experts_down_backward(const turnout_experts_args* args,
                                                    const turnout_context* context) {
  return turnout::run_call("turnout_sorted_experts_down_backward", args, context,
                           turnout::experts::call_down_backward<true>);
}

turnout_status turnout_sorted_experts_up_backward(const turnout_experts_args* args,
                                                  const turnout_context* context) {
  return turnout::run_call("turnout_sorted_experts_up_backward", args, context,
                           turnout::experts::call_up_backward<true>);
}
