/* Calls the operations of the first release on the CPU, and prints what they give. It never changes: a later
 * release adds a program for what is new in it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <turnout/turnout.h>

enum { T = 4, D = 32, N = 4, E = 3, K = 2, SLOTS = T * K, MARGIN = 256 };

static _Alignas(64) char arena[1 << 20];
static size_t arena_used;

static void* take(size_t bytes) {
  void* start = arena + arena_used;
  arena_used += (bytes + 63) / 64 * 64;
  if (arena_used > sizeof arena) abort();
  return start;
}

/* A copy with garbage after it, where the fields of later releases would be. */
static void* with_margin(const void* value, size_t size) {
  return memcpy(memset(take(size + MARGIN), 0xA5, size + MARGIN), value, size);
}

#define STRUCT(type, ...) \
  ((const type*)with_margin(&(type){.struct_size = sizeof(type), __VA_ARGS__}, sizeof(type)))

static int64_t elements(const DLTensor* tensor) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) count *= tensor->shape[axis];
  return count;
}

/* Zeros, with the axes that are not 0. */
static const DLTensor* zeros(uint8_t code, uint8_t bits, int64_t a, int64_t b, int64_t c) {
  DLTensor* tensor = take(sizeof(DLTensor));
  *tensor = (DLTensor){.device = {kDLCPU, 0},
                       .ndim = (a > 0) + (b > 0) + (c > 0),
                       .dtype = {code, bits, 1},
                       .shape = with_margin((int64_t[]){a, b, c}, 3 * sizeof(int64_t))};
  tensor->data = take((size_t)elements(tensor) * bits / 8);
  return tensor;
}

static const DLTensor* floats(int64_t a, int64_t b, int64_t c) { return zeros(kDLFloat, 32, a, b, c); }
static const DLTensor* integers(int64_t a, int64_t b) { return zeros(kDLInt, 32, a, b, 0); }
static const DLTensor* bytes(int64_t a, int64_t b, int64_t c) { return zeros(kDLUInt, 8, a, b, c); }

static const DLTensor* waves(int64_t a, int64_t b, int64_t c) {
  const DLTensor* tensor = floats(a, b, c);
  for (int64_t i = 0; i < elements(tensor); ++i)
    ((float*)tensor->data)[i] = (float)((i * (i + 37) + a + b) % 127 - 63) / 64;
  return tensor;
}

/* Two sums that any changed or misplaced element moves. */
static void print(const char* name, const DLTensor* tensor) {
  double squares = 0, by_place = 0;
  for (int64_t i = 0; i < elements(tensor); ++i) {
    const double value = tensor->dtype.code == kDLFloat ? ((const float*)tensor->data)[i]
                         : tensor->dtype.bits == 32     ? (double)((const int32_t*)tensor->data)[i]
                                                        : (double)((const uint8_t*)tensor->data)[i];
    squares += value * value;
    by_place += (value + 1) * (value + 1) * (double)(i % 7 + 1);
  }
  printf("%s %.6g %.6g\n", name, squares, by_place);
}

static void check(turnout_status status) {
  if (status == TURNOUT_OK) return;
  fprintf(stderr, "%s\n", turnout_last_error());
  exit(EXIT_FAILURE);
}

#define CALL(function, type, ...)                                                                        \
  do {                                                                                                   \
    const type* args = STRUCT(type, __VA_ARGS__);                                                        \
    size_t size = 0;                                                                                     \
    check(function(args, STRUCT(turnout_context, .query_workspace_bytes = &size)));                      \
    void* workspace = malloc(size + 1);                                                                  \
    check(function(args, STRUCT(turnout_context, .workspace = workspace, .workspace_bytes = size + 1))); \
    free(workspace);                                                                                     \
  } while (0)
#define RUN(name, ...) CALL(turnout_##name, turnout_##name##_args, __VA_ARGS__)
#define PRINT(tensor) print(#tensor, tensor)

static void router(const DLTensor* ids, const DLTensor* weights) {
  const DLTensor *logits = waves(T, E, 0), *counts = integers(E, 0), *chosen = floats(T, K, 0);
  const DLTensor *grad_logits = floats(T, E, 0), *probabilities = floats(T, E, 0), *loss = floats(0, 0, 0);
  const DLTensor* bias = waves(E, 0, 0);
  RUN(route, .logits = logits, .k = K, .score = TURNOUT_SCORE_SIGMOID, .normalize = 1, .scale = 2,
      .bias = bias, .ids = ids, .weights = weights, .counts = counts, .chosen_logits = chosen);
  PRINT(ids), PRINT(weights), PRINT(counts);
  RUN(route_backward, .score = TURNOUT_SCORE_SIGMOID, .ids = ids, .chosen_logits = chosen,
      .grad_weights = waves(T, K, 0), .grad_logits = grad_logits);
  PRINT(grad_logits);
  RUN(router_probabilities, .logits = logits, .k = K, .probabilities = probabilities);
  RUN(router_probabilities_backward, .logits = logits, .grad_probabilities = logits,
      .grad_logits = grad_logits);
  PRINT(probabilities), PRINT(grad_logits);
  RUN(balance_loss, .logits = logits, .k = K, .coeff = 3, .loss = loss, .grad_logits = grad_logits);
  PRINT(loss), PRINT(grad_logits);
  RUN(dense_balance_loss, .probabilities = probabilities, .counts = counts, .num_experts = E, .k = K,
      .coeff = 1, .total_tokens = T, .loss = loss);
  PRINT(loss);
  RUN(z_loss, .logits = logits, .coeff = 2, .loss = loss);
  RUN(update_bias, .bias = bias, .counts = counts, .rate = 0.5F, .out = bias);
  PRINT(loss), PRINT(bias);
}

static void row_moves(const DLTensor* ids, const DLTensor* weights, const DLTensor* sizes) {
  const DLTensor *order = integers(SLOTS, 0), *position = integers(T, K), *x = waves(T, D, 0);
  const DLTensor *rows = floats(SLOTS, D, 0), *out = floats(T, D, 0), *grad_rows = floats(SLOTS, D, 0);
  const DLTensor *table = waves(SLOTS, D, 0), *factors = waves(SLOTS, 0, 0);
  RUN(plan, .ids = ids, .order = order, .position = position, .group_sizes = sizes);
  RUN(dispatch, .x = x, .order = order, .position = position, .out = rows);
  RUN(combine, .rows = rows, .position = position, .weights = weights, .out = out);
  RUN(combine_backward, .grad_out = x, .order = order, .position = position, .weights = weights,
      .grad_rows = grad_rows);
  PRINT(order), PRINT(sizes), PRINT(rows), PRINT(out), PRINT(grad_rows);
  RUN(ragged_gather, .x = table, .indices = order, .weights = factors, .start = 1, .end = 6, .out = rows);
  RUN(ragged_gather_backward, .grad_out = table, .indices = order, .start = 1, .end = 6, .grad_x = grad_rows);
  PRINT(rows), PRINT(grad_rows);
  RUN(ragged_gather_reduce, .x = table, .indices = order, .weights = factors, .group_size = K, .out = out);
  RUN(ragged_gather_reduce_backward, .grad_out = x, .indices = order, .group_size = K, .grad_x = grad_rows);
  PRINT(out), PRINT(grad_rows);
}

/* [E, D, 2 N] in NVFP4. */
static const turnout_quantized* quantized_weight(void) {
  const DLTensor *data = bytes(E, N + N, D / 2), *scale = bytes(E, 128, 4), *amax = floats(E, 0, 0);
  const DLTensor *values = floats(E, N + N, D), *swizzled = bytes(E, 128, 4);
#define WEIGHT                                                                                               \
  .format = TURNOUT_FORMAT_NVFP4, .arrangement = TURNOUT_ARRANGEMENT_BATCHES, .num_parts = E, .rows = N + N, \
  .cols = D, .row_data = data, .row_scale = scale, .row_amax = amax
  const turnout_quantized* stored = STRUCT(turnout_quantized, WEIGHT);
  RUN(quantize, .x = waves(E, N + N, D), .stochastic = 1, .seed = 7, .out = stored);
  RUN(dequantize, .quantized = stored, .out = values);
  RUN(convert_scales, .quantized = stored, .swizzle = 1, .out = swizzled);
  PRINT(data), PRINT(values), PRINT(swizzled);
  return STRUCT(turnout_quantized, WEIGHT, .transposed = 1);
}

static void products(const DLTensor* sizes, const turnout_quantized* quantized) {
  const DLTensor *x = waves(SLOTS, D, 0), *w = waves(E, D, N + N), *out = floats(SLOTS, N + N, 0);
  const DLTensor *grad_w = floats(E, D, N + N), *grad_bias = floats(E, N + N, 0), *d = waves(E, T, N);
  RUN(grouped_gemm, .x = x, .w = w, .group_sizes = sizes, .bias = waves(E, N + N, 0), .out = out);
  PRINT(out);
  RUN(grouped_gemm, .x = x, .quantized_w = quantized, .group_sizes = sizes, .out = out);
  PRINT(out);
  RUN(grouped_gemm, .x = x, .w = w, .group_sizes = sizes, .recipe = TURNOUT_RECIPE_MXFP8, .out = out);
  RUN(grouped_gemm_weight_grad, .x = x, .grad_out = waves(SLOTS, N + N, 0), .group_sizes = sizes,
      .recipe = TURNOUT_RECIPE_FP8_BLOCK, .grad_w = grad_w, .grad_bias = grad_bias);
  RUN(strided_batched_gemm, .batch_count = E, .m = N, .n = T, .k = D, .alpha = 0.5F, .beta = 2, .a = w,
      .lda = D, .stride_a = 8, .transpose_a = 1, .b = x, .ldb = D, .stride_b = D, .c = d, .ldc = N,
      .stride_c = 16, .d = d, .ldd = N, .stride_d = 16);
  PRINT(out), PRINT(grad_w), PRINT(grad_bias), PRINT(d);
}

static void experts(const DLTensor* ids, const DLTensor* weights, const turnout_quantized* quantized) {
  const DLTensor *x = waves(T, D, 0), *w_up = waves(E, D, N + N), *w_down = waves(E, N, D);
  const DLTensor *b_up = waves(E, N + N, 0), *out = floats(T, D, 0), *grad_x = floats(T, D, 0);
  const DLTensor *kept = floats(SLOTS, N + N, 0), *grad_kept = floats(SLOTS, N + N, 0);
  const DLTensor *grad_w_up = floats(E, D, N + N), *grad_w_down = floats(E, N, D);
  const DLTensor* grad_weights = floats(T, K, 0);
#define LAYER                                                                                           \
  .x = x, .ids = ids, .weights = weights, .w_down = w_down, .b_up = b_up, .interleaved = 1, .limit = 2, \
  .activation = TURNOUT_ACTIVATION_SWIGLU_OAI
  RUN(experts, LAYER, .quantized_w_up = quantized, .out = out);
  PRINT(out);
  RUN(experts, LAYER, .w_up = w_up, .preactivation = kept, .out = out);
  CALL(turnout_experts_down_backward, turnout_experts_args, LAYER, .w_up = w_up, .preactivation = kept,
       .grad_out = x, .grad_preactivation = grad_kept, .grad_w_down = grad_w_down,
       .grad_weights = grad_weights);
  CALL(turnout_experts_up_backward, turnout_experts_args, LAYER, .w_up = w_up,
       .grad_preactivation = grad_kept, .grad_x = grad_x, .grad_w_up = grad_w_up);
  PRINT(out), PRINT(grad_w_down), PRINT(grad_weights), PRINT(grad_x), PRINT(grad_w_up);
}

int main(void) {
  check(turnout_set_num_threads(1));
  check(turnout_set_sm_limit(0));
  check(turnout_force_portable(0));
  const DLTensor *ids = integers(T, K), *weights = floats(T, K, 0), *sizes = integers(E, 0);
  router(ids, weights);
  row_moves(ids, weights, sizes);
  const turnout_quantized* quantized = quantized_weight();
  products(sizes, quantized);
  experts(ids, weights, quantized);
  printf("refused %d\n", (int)turnout_experts(STRUCT(turnout_experts_args, .ids = ids), NULL));
  return EXIT_SUCCESS;
}
