// Routing and probabilities, forward and backward. The losses are in api_losses.cpp.
#include "router/arguments.h"
#include "router/gradients.h"
#include "router/rows.h"

namespace turnout::router {
namespace {

template <typename Args>
Weighting weighting_of(const Args& args) {
  const Curve curve = curve_of(args.score);
  Divisor divisor = curve == Curve::kExp ? Divisor::kAll : Divisor::kNone;
  if (args.normalize != 0 || args.score == TURNOUT_SCORE_SOFTMAX_TOPK) divisor = Divisor::kChosen;
  return {curve, divisor, bit_cast<uint32_t>(args.scale) == 0 ? 1.0F : args.scale + 0.0F};
}

Groups groups_of(const turnout_route_args& args, int experts) {
  const int count = args.num_groups;
  if (count == 0) {
    require(args.group_topk == 0, "group_topk needs num_groups, got group_topk ", args.group_topk, " alone");
    require(args.group_score_top == 0, "group_score_top needs num_groups, got group_score_top ",
            args.group_score_top, " alone");
    return {};
  }
  require(count > 0 && experts % count == 0, "num_groups must divide the number of experts (", experts,
          "), got ", count);
  const int size = experts / count;
  const int kept = args.group_topk;
  require(kept >= 1 && kept <= count, "group_topk must be between 1 and num_groups (", count, "), got ",
          kept);
  require(args.k <= kept * size, "k must be at most the ", kept * size, " experts in the group_topk (", kept,
          ") kept groups, got ", args.k);
  const int top = args.group_score_top != 0 ? args.group_score_top : max_of(1, args.k / kept);
  require(top >= 1 && top <= size, "group_score_top must be between 1 and the size of a group (", size,
          "), got ", top);
  return kept == count ? Groups{} : Groups(experts, count, kept, top);
}

template <typename Args>
void read_maps(Call& call, const Args& args, const Tensor& logits, Route& route) {
  const Tensor map = packed_output(call, args.map, "map").expect_dtype({DType::kBool, DType::kUInt8});
  route.map = static_cast<uint8_t*>(map.expect_shape_of(logits).data());
  const Tensor bitmap = packed_output(call, args.bitmap, "bitmap").expect_dtype({DType::kUInt8});
  bitmap.expect_shape({logits.size(0), ceil_div<int64_t>(logits.size(1), 8)});
  route.bitmap = static_cast<uint8_t*>(bitmap.data());
}

void route(Call& call, const turnout_route_args& args) {
  const Tensor logits = expect_logits(call.input(args.logits, "logits"));
  const int64_t tokens = logits.size(0);
  const int64_t experts = logits.size(1);
  expect_k(args.k, experts);
  const Tensor bias = call.optional_input(args.bias, "bias").expect_shape({experts}).expect_any_float();
  const Tensor given_ids =
      call.optional_input(args.given_ids, "given_ids").expect_shape({tokens, args.k}).expect_index();
  require(!given_ids || (args.dense_weights == nullptr && args.map == nullptr && args.bitmap == nullptr),
          "given_ids may repeat and so have no dense form, got dense_weights, map or bitmap");
  const auto by_slot = [&](const DLTensor* tensor, const char* name, DType dtype) {
    return packed_output(call, tensor, name).expect_shape({tokens, args.k}).expect_dtype({dtype}).data();
  };
  const Tensor counts = packed_output(call, args.counts, "counts");
  const Tensor dense_weights = packed_output(call, args.dense_weights, "dense_weights");
  Route route{
      .logits = Rows(logits.matrix()),
      .k = args.k,
      .weighting = weighting_of(args),
      .bias = bias.matrix(),
      .groups = groups_of(args, static_cast<int>(experts)),
      .mask = read_mask(call, args.mask, logits).matrix(),
      .given_ids = given_ids.matrix(),
      .sequence_length = tokens,
      .ids = static_cast<int32_t*>(by_slot(args.ids, "ids", DType::kInt32)),
      .weights = static_cast<float*>(by_slot(args.weights, "weights", DType::kFloat32)),
      .chosen_logits = static_cast<float*>(by_slot(args.chosen_logits, "chosen_logits", DType::kFloat32)),
      .counts = static_cast<int32_t*>(counts.expect_shape({experts}).expect_dtype({DType::kInt32}).data()),
      .dense_weights = dense_weights.expect_shape_of(logits).expect_dtype_of(logits).data()};
  // Every score rises with its logit, so only a sum can change the order.
  route.keys_are_scores =
      args.score != TURNOUT_SCORE_SOFTMAX_TOPK && !given_ids && (bias || route.groups.top > 1);
  read_maps(call, args, logits, route);
  if (call.ready()) run(call.queue(), route);
}

void route_backward(Call& call, const turnout_route_backward_args& args) {
  const Weighting weighting = weighting_of(args);
  const Tensor out = expect_logits(call.output(args.grad_logits, "grad_logits")).expect_contiguous();
  const Tensor ids = call.input(args.ids, "ids").expect_shape({out.size(0), kAnyLength}).expect_index();
  expect_k(ids.size(1), out.size(1));
  const Tensor chosen_logits = call.input(args.chosen_logits, "chosen_logits");
  chosen_logits.expect_shape_of(ids).expect_dtype({DType::kFloat32});
  const bool whole_row = weighting.divisor == Divisor::kAll;
  const Tensor logits =
      whole_row ? call.input(args.logits, "logits") : call.optional_input(args.logits, "logits");
  logits.expect_shape_of(out).expect_float();
  const bool dense = args.grad_dense_weights != nullptr;
  require(dense != (args.grad_weights != nullptr),
          "one of grad_weights and grad_dense_weights is required, got ", dense ? "both" : "neither");
  const Tensor upstream = dense
                              ? call.input(args.grad_dense_weights, "grad_dense_weights").expect_shape_of(out)
                              : call.input(args.grad_weights, "grad_weights").expect_shape_of(ids);
  upstream.expect_any_float();
  if (!call.ready()) return;

  const auto run_as = [&]<Slots kSlots>() {
    each_row(call.queue(), WeightsGradient<kSlots>{.weighting = weighting,
                                                   .distinct_ids = args.distinct_ids != 0,
                                                   .dense_upstream = dense,
                                                   .ids = ids.matrix(),
                                                   .chosen_logits = chosen_logits.matrix(),
                                                   .upstream = upstream.matrix(),
                                                   .grad_logits = Rows(out.matrix()),
                                                   .logits = Rows(logits.matrix())});
  };
  if (whole_row) return run_as.operator()<Slots::kInWholeRow>();
  const bool plain = call.queue().on_gpu && ids.size(1) <= kWarpSize && args.distinct_ids != 0 && !dense &&
                     ids.dtype() == DType::kInt32 && upstream.dtype() == DType::kFloat32;
  plain ? run_as.operator()<Slots::kPlain>() : run_as.operator()<Slots::kAny>();
}

void probabilities(Call& call, const turnout_router_probabilities_args& args) {
  const Tensor logits = expect_logits(call.input(args.logits, "logits"));
  expect_k(args.k, logits.size(1));
  const Tensor out = call.output(args.probabilities, "probabilities").expect_shape_of(logits);
  Route route{.logits = Rows(logits.matrix()),
              .k = args.k,
              .weighting = {curve_of(args.score), Divisor::kAll},
              .sequence_length = logits.size(0),
              .probabilities = Rows(out.expect_dtype({DType::kFloat32}).expect_contiguous().matrix())};
  read_maps(call, args, logits, route);
  if (call.ready()) run(call.queue(), route);
}

void probabilities_backward(Call& call, const turnout_router_probabilities_backward_args& args) {
  const Tensor logits = expect_logits(call.input(args.logits, "logits"));
  const Tensor upstream = call.input(args.grad_probabilities, "grad_probabilities");
  const Tensor out = call.output(args.grad_logits, "grad_logits").expect_contiguous();
  const ProbabilitiesGradient task{Rows(logits.matrix()), curve_of(args.score),
                                   Rows(upstream.expect_shape_of(logits).expect_float().matrix()),
                                   Rows(out.expect_shape_of(logits).expect_float().matrix())};
  if (call.ready()) each_row(call.queue(), task);
}

}  // namespace
}  // namespace turnout::router

turnout_status turnout_route(const turnout_route_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_route", args, context, turnout::router::route);
}

turnout_status turnout_route_backward(const turnout_route_backward_args* args,
                                      const turnout_context* context) {
  return turnout::run_call("turnout_route_backward", args, context, turnout::router::route_backward);
}

turnout_status turnout_router_probabilities(const turnout_router_probabilities_args* args,
                                            const turnout_context* context) {
  return turnout::run_call("turnout_router_probabilities", args, context, turnout::router::probabilities);
}

turnout_status turnout_router_probabilities_backward(const turnout_router_probabilities_backward_args* args,
                                                     const turnout_context* context) {
  return turnout::run_call("turnout_router_probabilities_backward", args, context,
                           turnout::router::probabilities_backward);
}
