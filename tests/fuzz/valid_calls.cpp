// A valid call of each operation. One that has no entry here fails the fuzz.
#include <algorithm>
#include <stdexcept>
#include <string_view>

#include "author.h"
#include "gemm/activation.h"
#include "quant/recipes.h"

namespace turnout::fuzz {
namespace {

// The router.

struct Logits {
  int64_t tokens;
  int64_t experts;
  DLDataType dtype;

  explicit Logits(Author& a) : tokens(a.length()), experts(a.length() + 1), dtype(a.float_type()) {
    a.input("logits", dtype, shape());
  }
  Integers shape() const { return {tokens, experts}; }
};

void optional_mask(Author& a, int64_t tokens) {
  if (a.maybe()) a.indices("mask", kUInt8, {tokens}, 0, 2);
}

void optional_maps(Author& a, const Logits& logits) {
  if (a.maybe()) a.output("map", kUInt8, logits.shape());
  if (a.maybe()) a.output("bitmap", kUInt8, {logits.tokens, pieces(logits.experts, 8)});
}

int64_t score_and_k(Author& a, const Logits& logits) {
  a.set("score", a.random.below(4));
  return a.set("k", 1 + a.random.below(logits.experts));
}

void route(Author& a) {
  const Logits logits(a);
  int64_t k = score_and_k(a, logits);
  a.flag("normalize");
  optional_mask(a, logits.tokens);
  if (a.maybe()) a.input("bias", a.float_type(), {logits.experts});
  if (logits.experts % 3 == 0 && a.maybe()) {
    a.set("num_groups", 3);
    a.set("group_topk", 1 + a.random.below(3));
    k = a.set("k", std::min(k, logits.experts / 3));
  }
  if (a.random.one_in(3)) {
    a.indices("given_ids", a.index_type(), {logits.tokens, k}, -1, logits.experts + 1);
  } else {
    optional_maps(a, logits);
    if (a.maybe()) a.output("dense_weights", logits.dtype, logits.shape());
  }
  a.output("ids", kInt32, {logits.tokens, k});
  a.output("weights", kFloat32, {logits.tokens, k});
  if (a.maybe()) a.output("chosen_logits", kFloat32, {logits.tokens, k});
  if (a.maybe()) a.output("counts", kInt32, {logits.experts});
}

void route_backward(Author& a) {
  const Logits logits(a);
  const Integers slots{logits.tokens, 1 + a.random.below(logits.experts)};
  a.set("score", a.random.below(4));
  a.flag("normalize");
  a.indices("ids", a.index_type(), slots, -1, logits.experts);
  a.input("chosen_logits", kFloat32, slots);
  const bool dense = a.maybe();
  a.input(dense ? "grad_dense_weights" : "grad_weights", a.float_type(), dense ? logits.shape() : slots);
  a.output("grad_logits", logits.dtype, logits.shape());
}

void router_probabilities(Author& a) {
  const Logits logits(a);
  score_and_k(a, logits);
  a.output("probabilities", kFloat32, logits.shape());
  optional_maps(a, logits);
}

void router_probabilities_backward(Author& a) {
  const Logits logits(a);
  a.set("score", a.random.below(4));
  a.input("grad_probabilities", a.float_type(), logits.shape());
  a.output("grad_logits", logits.dtype, logits.shape());
}

void loss_outputs(Author& a, const char* gradient, DLDataType dtype, const Integers& shape) {
  a.draft.floats["coeff"] = 0.5F;
  const int64_t wanted = a.random.below(3);
  if (wanted != 0) a.output("loss", a.float_type(), {});
  if (wanted != 1) a.output(gradient, dtype, shape);
  if (wanted != 1 && a.maybe()) a.input("grad_loss", a.float_type(), {});
}

void balance_loss(Author& a) {
  const Logits logits(a);
  score_and_k(a, logits);
  optional_mask(a, logits.tokens);
  Integers counts{logits.experts};
  if (logits.tokens % 2 == 0 && a.maybe()) {
    counts.insert(counts.begin(), a.set("num_sequences", 2));
  } else if (a.maybe()) {
    a.scalar("total_tokens", logits.tokens + 1);
  }
  a.maybe() ? a.indices("counts", a.index_type(), counts, 0, 9) : a.output("own_counts", kInt32, counts);
  loss_outputs(a, "grad_logits", logits.dtype, logits.shape());
}

void dense_balance_loss(Author& a) {
  const int64_t experts = a.set("num_experts", a.length() + 1);
  const Integers shape{a.length(), experts * a.few()};
  const DLDataType dtype = a.float_type();
  a.set("k", 1 + a.random.below(experts));
  a.input("probabilities", dtype, shape);
  a.indices("counts", a.index_type(), {shape[1]}, 0, 9);
  a.scalar("total_tokens", shape[0] + 1);
  loss_outputs(a, "grad_probabilities", dtype, shape);
}

void z_loss(Author& a) {
  const Logits logits(a);
  optional_mask(a, logits.tokens);
  loss_outputs(a, "grad_logits", logits.dtype, logits.shape());
}

void update_bias(Author& a) {
  Integers shape{a.length() + 1};
  if (a.maybe()) shape.insert(shape.begin(), a.few(0));
  a.draft.floats["rate"] = 0.1F;
  a.input("bias", a.float_type(), shape);
  a.indices("counts", a.index_type(), shape, 0, 9);
  a.output("out", a.float_type(), shape);
}

// Sorting and moving rows.

void plan(Author& a) {
  const Integers slots{a.length(), a.few()};
  const int64_t experts = a.length() + 1;
  a.indices("ids", a.index_type(), slots, -1, experts + 3);
  a.scalar("expert_offset", a.few(0));
  a.output("order", kInt32, {slots[0] * slots[1]});
  a.output("position", kInt32, slots);
  a.output("group_sizes", kInt32, {experts});
}

// A plan that reverses its first slots and drops the others.
struct Plan {
  Integers slots;
  Integers tokens;
  Integers rows;
  DLDataType dtype;

  Plan(Author& a, bool with_order)
      : slots{a.length(), a.few()}, tokens{slots[0], a.length()}, dtype(a.float_type()) {
    const int64_t count = slots[0] * slots[1];
    const int64_t kept = a.random.below(count + 1);
    Integers position(count, -1);
    for (int64_t slot = 0; slot < kept; ++slot) position[slot] = kept - 1 - slot;
    rows = {count, tokens[1]};
    a.input("position", a.index_type(), slots, position);
    if (with_order) a.input("order", a.index_type(), {count}, position);
  }
};

void dispatch(Author& a) {
  const Plan plan(a, true);
  a.input("x", plan.dtype, plan.tokens);
  a.output("out", plan.dtype, plan.rows);
}

void combine(Author& a) {
  const Plan plan(a, false);
  a.input("rows", plan.dtype, plan.rows);
  if (a.maybe()) a.input("weights", a.float_type(), plan.slots);
  a.output("out", plan.dtype, plan.tokens);
}

void combine_backward(Author& a) {
  const Plan plan(a, true);
  const int64_t wanted = a.random.below(3);
  a.input("grad_out", plan.dtype, plan.tokens);
  a.input("rows", plan.dtype, plan.rows);
  a.input("weights", a.float_type(), plan.slots);
  if (wanted != 0) a.output("grad_rows", plan.dtype, plan.rows);
  if (wanted != 1) a.output("grad_weights", a.float_type(), plan.slots);
}

template <bool kReduces, bool kBackward>
void ragged_gather(Author& a) {
  const Integers x{a.length() + 1, a.length()};
  const Integers out{a.length(), x[1]};
  const int64_t count = out[0] * (kReduces ? a.set("group_size", a.few()) : 1);
  const DLDataType dtype = a.float_type();
  a.input("x", dtype, x);
  a.indices("indices", a.index_type(), {count}, 0, x[0]);
  const bool weighted = a.maybe();
  if (weighted) a.input("weights", a.float_type(), {count});
  if (kReduces && a.maybe()) a.indices("valid", kUInt8, {count}, 0, 2);
  if (!kReduces && a.flag("has_end")) {
    const int64_t end = a.random.below(count + 1);
    a.scalar("end", end);
    a.scalar("start", a.random.below(end + 1));
  }
  if (!kBackward) return a.output("out", dtype, out);
  a.input("grad_out", dtype, out);
  if (weighted) a.output("grad_weights", a.float_type(), {count});
  if (!weighted || a.maybe()) a.output("grad_x", dtype, x);
}

// Quantization.

Quantization any_tensor(Author& a, bool with_hadamard) {
  Quantization layout = a.any_format();
  layout.arrangement = static_cast<turnout_arrangement>(a.random.below(layout.is_for_weights() ? 3 : 4));
  layout.parts = layout.arrangement == TURNOUT_ARRANGEMENT_WHOLE ? 0 : a.few();
  layout.rows = a.length();
  layout.cols = a.length();
  layout.splits = a.sizes(layout.parts, layout.rows);
  layout.transposed = layout.arrangement <= TURNOUT_ARRANGEMENT_BATCHES && a.random.one_in(4);
  layout.columnwise = !layout.is_for_weights() && a.maybe();
  layout.rowwise = !layout.columnwise || a.maybe();
  layout.hadamard =
      with_hadamard && layout.format == TURNOUT_FORMAT_NVFP4 && layout.block_rows != 16 && layout.columnwise;
  return layout;
}

void quantize(Author& a) {
  const Quantization layout = any_tensor(a, a.maybe());
  a.quantized("out", layout, Role::kOutput);
  a.input("x", layout.hadamard ? kBFloat16 : a.float_type(), layout.shape());
  if (layout.is_fp8()) a.flag("pow2");
  if (layout.format == TURNOUT_FORMAT_NVFP4 && a.flag("stochastic")) a.scalar("seed", 7);
  if (layout.arrangement != TURNOUT_ARRANGEMENT_SPLITS) return;
  if (a.maybe()) return a.input("sizes", a.index_type(), {layout.parts}, layout.splits);
  a.draft.lists["host_sizes"] = layout.splits;
}

void dequantize(Author& a) {
  const Quantization layout = any_tensor(a, a.maybe());
  a.quantized("quantized", layout);
  a.set("columnwise", layout.columnwise ? 1 : 0);
  a.output("out", a.float_type(), layout.shape());
}

void convert_scales(Author& a) {
  Quantization layout = any_tensor(a, false);
  while (layout.is_fp8() || layout.is_for_weights()) layout = any_tensor(a, false);
  a.quantized("quantized", layout);
  a.set("columnwise", layout.columnwise ? 1 : 0);
  a.flag("swizzle");
  a.output("out", kUInt8, layout.scale_shape(layout.columnwise));
}

// Products.

struct Groups {
  int64_t count;
  int64_t rows;
  Integers all_sizes;

  explicit Groups(Author& a) : count(a.few()), rows(a.length()) {
    const int64_t offset = a.random.pick({0, 0, 1, 2});
    all_sizes = a.sizes(offset + count + a.random.below(2), rows);
    a.input("group_sizes", a.index_type(), {std::ssize(all_sizes)}, all_sizes);
    a.scalar("group_offset", offset);
  }
};

turnout_recipe optional_recipe(Author& a) {
  const auto recipe = static_cast<turnout_recipe>(a.set("recipe", a.maybe() ? 0 : a.few()));
  if (recipe == TURNOUT_RECIPE_NVFP4) a.scalar("seed", 7);
  if (a.maybe()) a.set("recipe_options", a.random.below(64) & quant::kRecipes.at(recipe).options);
  return recipe;
}

// [groups, in, out], in blocks along `in` unless it serves an input gradient.
void quantized_weight(Author& a, const std::string& name, Quantization layout, const Integers& shape,
                      bool input_gradient = false) {
  layout.arrangement = TURNOUT_ARRANGEMENT_BATCHES;
  layout.transposed = !input_gradient;
  layout.parts = shape[0];
  layout.rows = shape[input_gradient ? 1 : 2];
  layout.cols = shape[input_gradient ? 2 : 1];
  a.quantized("quantized_" + name, layout);
}

void grouped_gemm(Author& a) {
  const Groups groups(a);
  const Integers w{groups.count, a.length(), a.length()};
  const bool may_be_quantized = optional_recipe(a) == TURNOUT_RECIPE_NONE;
  const DLDataType dtype = a.float_type();
  const bool input_gradient = a.flag("input_gradient");
  if (may_be_quantized && !input_gradient && a.maybe()) {
    Quantization layout = a.any_format(true);
    layout.arrangement = TURNOUT_ARRANGEMENT_SPLITS;
    layout.splits = a.maybe() ? groups.all_sizes : a.sizes(a.few(), groups.rows);
    layout.parts = std::ssize(layout.splits);
    layout.rows = groups.rows;
    layout.cols = w[1];
    a.quantized("quantized_x", layout);
    if (layout.splits == groups.all_sizes && a.maybe()) a.draft.tensors.erase("group_sizes");
  } else {
    a.input("x", dtype, {groups.rows, w[1]});
  }
  may_be_quantized&& a.maybe() ? quantized_weight(a, "w", a.any_format(), w, input_gradient)
                               : a.input("w", dtype, w);
  if (a.maybe()) a.input("bias", a.float_type(), {groups.count, w[2]});
  a.output("out", a.float_type(), {groups.rows, w[2]});
}

void grouped_gemm_weight_grad(Author& a) {
  const Groups groups(a);
  const Integers w{groups.count, a.length(), a.length()};
  const DLDataType dtype = a.float_type();
  optional_recipe(a);
  a.input("x", dtype, {groups.rows, w[1]});
  a.input("grad_out", dtype, {groups.rows, w[2]});
  a.output("grad_w", a.flag("accumulate") ? kFloat32 : a.float_type(), w);
  if (a.maybe()) a.output("grad_bias", a.float_type(), {groups.count, w[2]});
}

class Layer {
 public:
  Layer(Author& a, bool sorted)
      : a_(a),
        fused_(a.random.one_in(6)),
        dtype_(fused_ ? kBFloat16 : a.float_type()),
        x_{a.length(), any_width()},
        slots_{x_[0], sorted ? 1 : a.few()} {
    const int64_t experts = a.few();
    const int64_t width = any_width();
    const bool gated =
        gemm::kActivations.at(a.set("activation", a.random.below(gemm::kActivations.size()))).defaults.gated;
    const bool separate = gated && !a.flag("interleaved") && a.maybe();
    hidden_ = {slots_[0] * slots_[1], gated ? 2 * width : width};
    a.input("x", dtype_, x_);
    if (!sorted && a.random.one_in(3)) {
      a.indices("expert_map", kInt32, {experts + 1}, -1, experts);
    } else {
      a.scalar("expert_offset", a.random.below(2));
    }
    if (sorted) {
      a.input("group_sizes", a.index_type(), {experts + 1}, a.sizes(experts + 1, x_[0]));
      slots_.pop_back();
    } else {
      a.indices("ids", a.index_type(), slots_, -1, experts + 2);
    }
    if (!sorted || a.maybe()) a.input("weights", a.float_type(), slots_);
    if (a.maybe()) a.set("total_experts", experts * a.few());
    a.flag("allow_tf32");
    weight_inputs_ = a.flag("weight_inputs");
    const turnout_recipe recipe = fused_ ? fused_recipe() : optional_recipe(a);
    if (recipe != TURNOUT_RECIPE_NVFP4 && recipe != TURNOUT_RECIPE_FP8) a.flag("batch_invariant");
    const auto weights = [&](const std::vector<std::string>& names, const Integers& shape) {
      const Quantization layout = a.any_format();
      const bool quantized = recipe == TURNOUT_RECIPE_NONE && a.maybe();
      for (const std::string& name : names)
        quantized ? quantized_weight(a, name, layout, shape) : a.input(name, dtype_, shape);
    };
    separate ? weights({"w_up", "w_gate"}, {experts, x_[1], width})
             : weights({"w_up"}, {experts, x_[1], hidden_[1]});
    weights({"w_down"}, {experts, width, x_[1]});
    const Quantization ready{
        .format = TURNOUT_FORMAT_FP8, .block_rows = 128, .scale_type = kFloat32, .columnwise = true};
    if (fused_ && a.maybe()) quantized_weight(a, "w_up", ready, {experts, x_[1], hidden_[1]});
    if (fused_ && a.maybe()) quantized_weight(a, "w_down", ready, {experts, width, x_[1]});
    if (a.maybe()) a.input("b_up", dtype_, {experts, hidden_[1]});
    if (a.maybe()) a.input("b_down", dtype_, {experts, x_[1]});
    if (x_[1] > 0 && a.random.one_in(3))
      a.output("row_scratch", dtype_, {hidden_[0], 1 + a.random.below(x_[1])});
    if (recipe != TURNOUT_RECIPE_NONE) return;
    if (a.random.one_in(3)) adapter("lora_up", {experts, x_[1], hidden_[1]});
    if (a.random.one_in(3)) adapter("lora_down", {experts, width, x_[1]});
  }

  void forward() {
    for (const auto& [name, shape] : adapters_) {
      if (a_.maybe()) a_.output(name + "_hidden", dtype_, shape);
    }
    a_.output("out", dtype_, x_);
    if (a_.maybe()) a_.output("preactivation", kept_type(), kept_shape());
  }

  void down_backward() {
    a_.input("grad_out", dtype_, x_);
    a_.input("preactivation", kept_type(), kept_shape());
    if (a_.maybe()) a_.output("grad_preactivation", kept_type(), kept_shape());
    gradients({"w_down", "b_down"}, !weight_inputs_);
    if (fused_ && a_.draft.tensors.contains("b_up") && a_.maybe())
      a_.output("fused_grad_b_up", a_.float_type(), a_.draft.tensors.at("b_up").shape);
    adapter_gradients("lora_down");
  }

  void up_backward() {
    a_.input("grad_preactivation", kept_type(), kept_shape());
    if (a_.maybe()) a_.output("grad_x", dtype_, x_);
    std::vector<std::string> names{"w_up", "w_gate"};
    if (!fused_) names.emplace_back("b_up");
    gradients(names, weight_inputs_);
    adapter_gradients("lora_up");
  }

 private:
  int64_t any_width() { return fused_ ? a_.random.pick({16, 48, 128, 144}) : a_.length(); }
  DLDataType kept_type() const { return fused_ ? kUInt8 : dtype_; }
  Integers kept_shape() const {
    return {hidden_[0], fused_ ? TURNOUT_FP8_PREACTIVATION_BYTES(hidden_[1]) : hidden_[1]};
  }

  turnout_recipe fused_recipe() {
    a_.set("recipe", TURNOUT_RECIPE_FP8_BLOCK);
    if (a_.maybe()) a_.set("recipe_options", TURNOUT_RECIPE_E5M2_GRADIENTS);
    return TURNOUT_RECIPE_FP8_BLOCK;
  }

  void adapter(const std::string& name, const Integers& weight) {
    const int64_t rank = a_.maybe() ? a_.few() : 17;
    a_.input(name + "_a", a_.float_type(), {weight[0], weight[1], rank});
    a_.input(name + "_b", a_.float_type(), {weight[0], rank, weight[2]});
    a_.draft.floats[name + "_scale"] = 0.5F;
    adapters_[name] = {hidden_[0], padded(rank, 16)};
  }

  void adapter_gradients(const std::string& name) {
    if (!adapters_.contains(name)) return;
    a_.input(name + "_hidden", dtype_, adapters_.at(name));
    for (const std::string& factor : {name + "_a", name + "_b"}) {
      if (a_.maybe()) a_.output("grad_" + factor, a_.float_type(), a_.draft.tensors.at(factor).shape);
    }
  }

  void gradients(const std::vector<std::string>& names, bool of_routing_weights) {
    const DLDataType dtype = a_.flag("accumulate") ? kFloat32 : a_.float_type();
    for (const std::string& name : names) {
      const auto tensor = a_.draft.tensors.find(name);
      if (tensor != a_.draft.tensors.end() && a_.maybe())
        a_.output("grad_" + name, dtype, tensor->second.shape);
    }
    if (of_routing_weights && a_.draft.tensors.contains("weights") && a_.maybe())
      a_.output("grad_weights", a_.float_type(), slots_);
  }

  Author& a_;
  bool fused_;  // it is the fused FP8 layer
  DLDataType dtype_;
  Integers x_;
  Integers slots_;
  Integers hidden_;
  bool weight_inputs_;
  std::map<std::string, Integers> adapters_;  // the shape of each one's hidden rows
};

// A buffer of `batches` column-major matrices with gaps, with its leading dimension and stride.
Integers strided_buffer(Author& a, const std::string& name, int64_t batches, int64_t rows, int64_t cols) {
  const int64_t leading = a.set("ld" + name, std::max<int64_t>(rows, 1) + a.random.below(3));
  const int64_t stride = a.set("stride_" + name, leading * cols + a.random.below(3));
  return {batches * rows * cols == 0 ? 0 : (batches - 1) * stride + (cols - 1) * leading + rows};
}

void strided_batched_gemm(Author& a) {
  const int64_t batches = a.set("batch_count", a.few(0));
  const int64_t m = a.set("m", a.length());
  const int64_t n = a.set("n", a.length());
  const int64_t k = a.set("k", a.length());
  const DLDataType dtype = a.maybe() ? kBFloat16 : a.float_type();
  for (const std::string name : {"a", "b"}) {
    const int64_t side = name == "a" ? m : n;
    const bool k_contiguous = a.flag("transpose_" + name) == (name == "a");
    const Integers buffer =
        strided_buffer(a, name, batches, k_contiguous ? k : side, k_contiguous ? side : k);
    const bool scaled = dtype.code == kDLBfloat && a.maybe();
    a.input(name, scaled ? kUInt8 : dtype, buffer);
    if (!scaled) continue;
    a.flag(name + "_format");
    const bool across = a.flag(name + "_blocks_across");
    Integers scales{batches, padded(across ? k : side, 128), padded(pieces(across ? side : k, 32), 4)};
    if (!a.flag(name + "_swizzled") && k_contiguous == across) std::swap(scales[1], scales[2]);
    a.input(name + "_scale", kUInt8, scales);
  }
  a.draft.floats["alpha"] = a.random.pick({1.0F, 1.0F, 0.5F, 0.0F});
  if (a.maybe()) {
    a.draft.floats["beta"] = a.random.pick({1.0F, 0.5F});
    const Integers buffer = strided_buffer(a, "c", batches, m, n);
    a.input("c", a.float_type(), buffer);
  }
  a.draft.tensors["d"] = {a.float_type(), strided_buffer(a, "d", batches, m, n), Role::kBuffer};
}

const std::map<std::string_view, void (*)(Author&)> kValidCalls{
    {"route", route},
    {"route_backward", route_backward},
    {"router_probabilities", router_probabilities},
    {"router_probabilities_backward", router_probabilities_backward},
    {"balance_loss", balance_loss},
    {"dense_balance_loss", dense_balance_loss},
    {"z_loss", z_loss},
    {"update_bias", update_bias},
    {"plan", plan},
    {"dispatch", dispatch},
    {"combine", combine},
    {"combine_backward", combine_backward},
    {"ragged_gather", ragged_gather<false, false>},
    {"ragged_gather_backward", ragged_gather<false, true>},
    {"ragged_gather_reduce", ragged_gather<true, false>},
    {"ragged_gather_reduce_backward", ragged_gather<true, true>},
    {"quantize", quantize},
    {"dequantize", dequantize},
    {"convert_scales", convert_scales},
    {"grouped_gemm", grouped_gemm},
    {"grouped_gemm_weight_grad", grouped_gemm_weight_grad},
    {"experts", [](Author& a) { Layer(a, false).forward(); }},
    {"experts_down_backward", [](Author& a) { Layer(a, false).down_backward(); }},
    {"experts_up_backward", [](Author& a) { Layer(a, false).up_backward(); }},
    {"sorted_experts", [](Author& a) { Layer(a, true).forward(); }},
    {"sorted_experts_down_backward", [](Author& a) { Layer(a, true).down_backward(); }},
    {"sorted_experts_up_backward", [](Author& a) { Layer(a, true).up_backward(); }},
    {"strided_batched_gemm", strided_batched_gemm}};

}  // namespace

Draft valid_call(const bindings::Operation& operation, Random& random) {
  const auto entry = kValidCalls.find(operation.name);
  if (entry == kValidCalls.end())
    throw std::logic_error(std::string(operation.name) + " has no entry in " __FILE__);
  Draft draft{&operation};
  Author author(draft, random);
  entry->second(author);
  return draft;
}

}  // namespace turnout::fuzz
