/* A whole Mixture-of-Experts layer from C, on the CPU: the router and the experts, forward and backward.
 * On a GPU the calls are the same, with kDLCUDA tensors, a device workspace and a stream in the context. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <turnout/turnout.h>

enum { TOKENS = 3, HIDDEN = 4, WIDTH = 8, EXPERTS = 4, TOP_K = 2, SLOTS = TOKENS * TOP_K };

/* A row-major view of 32-bit values. */
static DLTensor view(void* data, uint8_t type, int32_t ndim, int64_t* shape) {
  return (DLTensor){
      .data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {type, 32, 1}, .shape = shape};
}

static int64_t elements(const DLTensor* tensor) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) count *= tensor->shape[axis];
  return count;
}

/* Stands in for a model's activations and weights. */
static DLTensor waves(float* data, int32_t ndim, int64_t* shape) {
  const DLTensor tensor = view(data, kDLFloat, ndim, shape);
  const int64_t count = elements(&tensor);
  for (int64_t i = 0; i < count; ++i) data[i] = (float)sin((double)(i * i + count));
  return tensor;
}

static void print(const char* name, const DLTensor* tensor) {
  printf("%s", name);
  for (int64_t i = 0; i < elements(tensor); ++i) printf(" %.6f", ((const float*)tensor->data)[i]);
  printf("\n");
}

static void check(turnout_status status) {
  if (status == TURNOUT_OK) return;
  fprintf(stderr, "%s\n", turnout_last_error());
  exit(EXIT_FAILURE);
}

/* Asks a call how much scratch memory it needs, and runs it. Calls in a row could share one workspace. */
#define RUN(operation, args)                                                                    \
  do {                                                                                          \
    size_t bytes = 0;                                                                           \
    turnout_context context = {.struct_size = sizeof context, .query_workspace_bytes = &bytes}; \
    check(operation(args, &context));                                                           \
    context = (turnout_context){                                                                \
        .struct_size = sizeof context, .workspace = malloc(bytes), .workspace_bytes = bytes};   \
    check(operation(args, &context));                                                           \
    free(context.workspace);                                                                    \
  } while (0)

int main(void) {
  float x_data[TOKENS * HIDDEN], logits_data[TOKENS * EXPERTS];
  float w_up_data[EXPERTS * HIDDEN * 2 * WIDTH], w_down_data[EXPERTS * WIDTH * HIDDEN];
  const DLTensor x = waves(x_data, 2, (int64_t[]){TOKENS, HIDDEN});
  const DLTensor logits = waves(logits_data, 2, (int64_t[]){TOKENS, EXPERTS});
  const DLTensor w_up = waves(w_up_data, 3, (int64_t[]){EXPERTS, HIDDEN, 2 * WIDTH});
  const DLTensor w_down = waves(w_down_data, 3, (int64_t[]){EXPERTS, WIDTH, HIDDEN});

  /* The forward pass. Fields that are left out are zero, which selects a softmax over the chosen experts, and
   * SwiGLU. Only training needs chosen_logits and preactivation. */
  int32_t ids_data[SLOTS];
  float weights_data[SLOTS], chosen_data[SLOTS], preactivation_data[SLOTS * 2 * WIDTH],
      out_data[TOKENS * HIDDEN];
  const DLTensor ids = view(ids_data, kDLInt, 2, (int64_t[]){TOKENS, TOP_K});
  const DLTensor weights = view(weights_data, kDLFloat, 2, ids.shape);
  const DLTensor chosen_logits = view(chosen_data, kDLFloat, 2, ids.shape);
  const DLTensor preactivation = view(preactivation_data, kDLFloat, 2, (int64_t[]){SLOTS, 2 * WIDTH});
  const DLTensor out = view(out_data, kDLFloat, 2, x.shape);
  const turnout_route_args route = {.struct_size = sizeof route,
                                    .logits = &logits,
                                    .k = TOP_K,
                                    .ids = &ids,
                                    .weights = &weights,
                                    .chosen_logits = &chosen_logits};
  turnout_experts_args experts = {.struct_size = sizeof experts,
                                  .x = &x,
                                  .ids = &ids,
                                  .weights = &weights,
                                  .w_up = &w_up,
                                  .w_down = &w_down,
                                  .preactivation = &preactivation,
                                  .out = &out};
  RUN(turnout_route, &route);
  RUN(turnout_experts, &experts);

  /* The backward pass of the loss |out|^2 / 2, whose gradient is `out`. */
  float grad_x_data[TOKENS * HIDDEN], grad_logits_data[TOKENS * EXPERTS];
  float grad_w_up_data[EXPERTS * HIDDEN * 2 * WIDTH], grad_w_down_data[EXPERTS * WIDTH * HIDDEN];
  float grad_weights_data[SLOTS], grad_preactivation_data[SLOTS * 2 * WIDTH];
  const DLTensor grad_x = view(grad_x_data, kDLFloat, 2, x.shape);
  const DLTensor grad_logits = view(grad_logits_data, kDLFloat, 2, logits.shape);
  const DLTensor grad_w_up = view(grad_w_up_data, kDLFloat, 3, w_up.shape);
  const DLTensor grad_w_down = view(grad_w_down_data, kDLFloat, 3, w_down.shape);
  const DLTensor grad_weights = view(grad_weights_data, kDLFloat, 2, ids.shape);
  const DLTensor grad_preactivation = view(grad_preactivation_data, kDLFloat, 2, preactivation.shape);
  experts.grad_out = &out;
  experts.grad_w_down = &grad_w_down;
  experts.grad_weights = &grad_weights;
  experts.grad_preactivation = &grad_preactivation;
  experts.grad_x = &grad_x;
  experts.grad_w_up = &grad_w_up;
  const turnout_route_backward_args route_backward = {.struct_size = sizeof route_backward,
                                                      .ids = &ids,
                                                      .chosen_logits = &chosen_logits,
                                                      .grad_weights = &grad_weights,
                                                      .grad_logits = &grad_logits};
  RUN(turnout_experts_down_backward, &experts);
  RUN(turnout_experts_up_backward, &experts);
  RUN(turnout_route_backward, &route_backward);

  print("out", &out);
  print("grad_x", &grad_x);
  print("grad_logits", &grad_logits);
  print("grad_w_up", &grad_w_up);
  print("grad_w_down", &grad_w_down);
  return EXIT_SUCCESS;
}
