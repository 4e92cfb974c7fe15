/* The expert MLP: sort, gather, two grouped products around an activation, and the weighted sum.
 *
 *   out[t] = sum over j of weights[t, j] * (activation(x[t] w_up[e] + b_up[e]) w_down[e] + b_down[e]),
 *
 * where e = ids[t, j] - expert_offset. A slot whose e is not one of the L local experts is dropped: it adds
 * nothing and gets no gradient. T is the number of tokens, d their width, n an expert's width and k the
 * choices per token; h is 2n if the activation is gated and n otherwise. Limits: 8192 local experts, and T *
 * k and each dimension below 2^31.
 *
 * turnout_sorted_experts is the same MLP for rows that are sorted by expert already, as a host's own
 * dispatcher leaves them. It reads `group_sizes` in place of `ids`, k is 1, and rows outside the local groups
 * become zero.
 *
 * To train, call turnout_experts with `preactivation`, and later turnout_experts_down_backward and
 * turnout_experts_up_backward with the same layer. The backward pass comes in two halves so that the caller
 * can free `preactivation` before it allocates the largest gradient. Each function ignores the others'
 * fields.
 * To lower the peak further, ask the up half for grad_x first and for the other gradients in a second call.
 *
 * The fused FP8 layer is a faster and smaller way to run TURNOUT_RECIPE_FP8_BLOCK. It needs a bfloat16 x, d
 * and n that are positive multiples of 16, and power-of-two scales; to train, also weights that are not
 * frozen in a quantized form. Inference takes it unasked. Training takes it if `preactivation` and
 * `grad_preactivation` are two contiguous uint8 tensors of shape [T * k, TURNOUT_FP8_PREACTIVATION_BYTES(h)],
 * aligned to 16 bytes.
 */
#ifndef TURNOUT_EXPERTS_H_
#define TURNOUT_EXPERTS_H_

#include "turnout/core.h"
#include "turnout/quant.h"

#define TURNOUT_FP8_PREACTIVATION_BYTES(h) ((h) + (h) / 32 + 8)

/* With g = min(gate, limit) and u = clamp(up, -limit, limit). GELU is the erf form, unless its name
 * says tanh. */
typedef enum turnout_activation {
  TURNOUT_ACTIVATION_SWIGLU = 0,     /* silu(g) * u */
  TURNOUT_ACTIVATION_SWIGLU_OAI = 1, /* g * sigmoid(alpha * g) * (u + 1), as in GPT-OSS */
  TURNOUT_ACTIVATION_GEGLU = 2,      /* gelu(g) * u */
  TURNOUT_ACTIVATION_GELU = 3,       /* this one and the next three are not gated */
  TURNOUT_ACTIVATION_SILU = 4,
  TURNOUT_ACTIVATION_RELU = 5,
  TURNOUT_ACTIVATION_RELU2 = 6, /* relu squared */
  TURNOUT_ACTIVATION_GEGLU_TANH = 7,
  TURNOUT_ACTIVATION_GELU_TANH = 8 /* not gated */
} turnout_activation;

/* Tensors have the type of x, except where noted. Weights may come in either stride order. */
typedef struct turnout_experts_args {
  size_t struct_size;

  /* The layer, for all three functions. */
  const DLTensor* x;       /* [T, d]: bfloat16, float16 or float32 */
  const DLTensor* ids;     /* [T, k]: int32 or int64 */
  const DLTensor* weights; /* [T, k]: any float type; for sorted rows, optional [T] */
  const DLTensor* w_up;    /* [L, d, h], gates first; or [L, d, n], the up half alone, beside w_gate */
  const DLTensor* w_gate;  /* optional [L, d, n] */
  const DLTensor* w_down;  /* [L, n, d] */
  const DLTensor* b_up;    /* optional [L, h] */
  const DLTensor* b_down;  /* optional [L, d] */
  int64_t expert_offset;
  const DLTensor* expert_offset_tensor; /* optional integer scalar, added to expert_offset */
  turnout_activation activation;
  float alpha;           /* SWIGLU_OAI only; 0 means 1.702 */
  float limit;           /* gated activations only; 0 means 7 for SWIGLU_OAI and no limit for the others */
  int32_t interleaved;   /* nonzero: gates are the even columns of w_up and b_up */
  int32_t weight_inputs; /* nonzero: the weight scales x[t] instead of the expert's result, and so no bias */
  int32_t batch_invariant; /* nonzero: a token's output has the same bits whatever else is in the batch */

  /* For both halves: nonzero adds to grad_w_down, grad_w_up and grad_w_gate, which are then float32. */
  int32_t accumulate;

  /* [T * k, h]: an optional output of turnout_experts and an input of the down half. Only these functions can
   * read it, and rows that belong to no local expert stay unwritten. */
  const DLTensor* preactivation;
  /* The same, from the down half (where it is optional) to the up half. If it has the type of x, it may be
   * `preactivation` itself, which is then overwritten. */
  const DLTensor* grad_preactivation;

  /* turnout_experts */
  const DLTensor* out; /* [T, d], which may be x itself */

  /* turnout_experts_down_backward. Every gradient is optional and has its tensor's shape. Those of weights,
   * biases and routing weights may have any float type. */
  const DLTensor* grad_out; /* an input */
  const DLTensor* grad_w_down;
  const DLTensor* grad_b_down;
  const DLTensor* grad_weights; /* with weight_inputs, the up half writes it instead */

  /* turnout_experts_up_backward */
  const DLTensor* grad_x;
  const DLTensor* grad_w_up;
  const DLTensor* grad_w_gate;
  const DLTensor* grad_b_up; /* the fused FP8 layer has fused_grad_b_up instead */

  /* More of the layer. Each quantized weight takes the place of its tensor and has no gradient: L batches
   * with a row-wise copy and `transposed` set, as in turnout_grouped_gemm_args. Gate and up have one format.
   *
   * With a recipe, quantized_w_up and quantized_w_down may instead stand beside their tensors, so that
   * several calls quantize a weight once. Each must then be that weight in the recipe's format, with both
   * copies, and with the rows of w_gate before those of w_up. The products read it, and the tensor gets its
   * gradient. */
  const turnout_quantized* quantized_w_up;
  const turnout_quantized* quantized_w_gate;
  const turnout_quantized* quantized_w_down;
  /* Quantizes the other operands of every product. NVFP4 and FP8 have scales that span tokens, and cannot be
   * batch-invariant. */
  turnout_recipe recipe;
  /* TURNOUT_RECIPE_NVFP4 rounds grad_out by this seed, and grad_preactivation by the next. */
  uint64_t seed;
  const DLTensor* seed_tensor; /* optional, one 32-bit or 64-bit integer, added to the seed modulo 2^64 */
  uint32_t recipe_options;     /* turnout_recipe_option flags */
  int32_t allow_tf32;          /* nonzero lets a GPU round float32 operands to TF32 */

  /* The whole layer's experts if this is a shard, or 0. It sizes scratch and picks kernels, and drops
   * nothing. */
  int64_t total_experts;
  /* Optional int32 [all experts]: each id's e, or -1, in place of expert_offset. Other ids are dropped. */
  const DLTensor* expert_map;
  /* For sorted rows, as in turnout_grouped_gemm_args, with expert_offset for its group_offset. */
  const DLTensor* group_sizes;

  /* Optional low-rank adapters (LoRA), which are part of the layer. A weight acts as w + scale * a b, which
   * is never formed. Each a and b has any strides and is bfloat16, float16 or float32; it is rounded to the
   * type of x. An adapter's rank r is from 1 to 256. There is no recipe beside one. */
  const DLTensor* lora_up_a;   /* [L, d, r] */
  const DLTensor* lora_up_b;   /* [L, r, h], with the gates first beside w_gate */
  const DLTensor* lora_down_a; /* [L, n, r] */
  const DLTensor* lora_down_b; /* [L, r, d] */
  float lora_up_scale;         /* +0 means 1, so pass -0 for zero */
  float lora_down_scale;
  /* [T * k, r rounded up to a multiple of 16], contiguous and aligned to 16 bytes: an adapter's input times
   * its a. Like `preactivation`, each is an optional output of turnout_experts. Its half of the backward pass
   * needs it for the gradient of b. */
  const DLTensor* lora_up_hidden;
  const DLTensor* lora_down_hidden;
  /* Optional outputs of the up half and of the down half, which `accumulate` does not concern. Ask for
   * those of the up half together with grad_x, with which they share a product. */
  const DLTensor* grad_lora_up_a;
  const DLTensor* grad_lora_up_b;
  const DLTensor* grad_lora_down_a;
  const DLTensor* grad_lora_down_b;

  /* Optional contiguous [T * k, c], with c from 1 to d, for a caller that can place two small buffers where
   * it could not place one large workspace. Each function uses it, if it can, in place of the slots' rows in
   * its workspace, and a query says so. With c < d, `out` and grad_x are computed c columns at a time, which
   * needs plain weights and no recipe, adapter or batch_invariant. A multiple of 256 is fastest. */
  const DLTensor* row_scratch;

  /* An optional output of the down half in the fused FP8 layer, where it takes the place of grad_b_up. Only
   * that half sees the gradient of the pre-activations before it is quantized. */
  const DLTensor* fused_grad_b_up;
} turnout_experts_args;

TURNOUT_API turnout_status turnout_experts(const turnout_experts_args* args, const turnout_context* context);
TURNOUT_API turnout_status turnout_experts_down_backward(const turnout_experts_args* args,
                                                         const turnout_context* context);
TURNOUT_API turnout_status turnout_experts_up_backward(const turnout_experts_args* args,
                                                       const turnout_context* context);

TURNOUT_API turnout_status turnout_sorted_experts(const turnout_experts_args* args,
                                                  const turnout_context* context);
TURNOUT_API turnout_status turnout_sorted_experts_down_backward(const turnout_experts_args* args,
                                                                const turnout_context* context);
TURNOUT_API turnout_status turnout_sorted_experts_up_backward(const turnout_experts_args* args,
                                                              const turnout_context* context);

#endif /* TURNOUT_EXPERTS_H_ */
