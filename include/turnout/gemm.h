/* Grouped matrix products. Group g owns `group_sizes[g]` consecutive rows, and the sizes stay on the device.
 *
 * `group_sizes` (int32 or int64) covers all groups, while weights and biases cover the G local ones, which
 * start at group `group_offset`. On the GPU a negative size counts as 0, sizes are cut at the last row and a
 * local group that `group_sizes` does not cover is empty. On the CPU, and with TURNOUT_CHECK=1, each of these
 * is TURNOUT_INVALID_VALUE. Limits: 8192 local groups, and each dimension below 2^31 (at most 2^30 with a
 * recipe). */
#ifndef TURNOUT_GEMM_H_
#define TURNOUT_GEMM_H_

#include "turnout/core.h"
#include "turnout/quant.h"

/* out[r] = x[r] w[g] + bias[g] for each row r of local group g. Every other row of `out` is zero.
 * The input gradient is the same call with the last two axes of `w` swapped, and `input_gradient` set.
 *
 * Of a quantized operand the row-wise copy is read. Beside bfloat16 or another quantized operand its values
 * are multiplied exactly; beside float16 or float32 they are first rounded to that type. */
typedef struct turnout_grouped_gemm_args {
  size_t struct_size;
  const DLTensor* x;           /* [rows, in]: bfloat16, float16 or float32 */
  const DLTensor* w;           /* [G, in, out], of x's type, in either stride order */
  const DLTensor* group_sizes; /* [all groups] */
  const DLTensor* bias;        /* optional [G, out], any float type */
  int64_t group_offset;
  const DLTensor* group_offset_tensor; /* optional integer scalar, added to group_offset */
  const DLTensor* out;                 /* [rows, out], any float type */

  /* In place of x: splits. Without `group_sizes` they are the groups. Where a split is no group, its values
   * may be rounded to bfloat16. */
  const turnout_quantized* quantized_x;
  /* In place of w: G batches of [out, in], with `transposed` set, so that blocks run along `in`. Under
   * `input_gradient` it is the same tensor without `transposed`, and a recipe then prefers its column-wise
   * copy. */
  const turnout_quantized* quantized_w;
  turnout_recipe recipe;       /* quantizes those of x and w that are not quantized yet */
  int32_t input_gradient;      /* nonzero: x is a gradient, which a recipe quantizes as one */
  uint64_t seed;               /* for the gradients of TURNOUT_RECIPE_NVFP4 */
  const DLTensor* seed_tensor; /* optional, one 32-bit or 64-bit integer, added to the seed modulo 2^64 */
  uint32_t recipe_options;     /* turnout_recipe_option flags */
  int32_t allow_tf32;          /* nonzero lets a GPU round float32 operands to TF32 */
} turnout_grouped_gemm_args;

TURNOUT_API turnout_status turnout_grouped_gemm(const turnout_grouped_gemm_args* args,
                                                const turnout_context* context);

/* grad_w[g] = x[rows of g]^T grad_out[rows of g], and grad_bias[g] = the sum of those rows of grad_out.
 * An empty group gets zeros. At least one of the two outputs is given. */
typedef struct turnout_grouped_gemm_weight_grad_args {
  size_t struct_size;
  const DLTensor* x;           /* [rows, in]; may be left out with grad_w */
  const DLTensor* grad_out;    /* [rows, out], of x's type */
  const DLTensor* group_sizes; /* [all groups] */
  const DLTensor* bias;        /* must be NULL: a bias has no meaning in this pass, and is refused */
  int64_t group_offset;
  const DLTensor* group_offset_tensor; /* optional integer scalar, added to group_offset */
  int32_t accumulate;                  /* nonzero adds to grad_w, which is then float32 */
  const DLTensor* grad_w;              /* optional [G, in, out], any float type, in either stride order */
  const DLTensor* grad_bias;           /* optional [G, out], any float type; always overwritten */

  turnout_recipe recipe;       /* quantizes x and grad_out for grad_w; grad_bias sums the rows as they are */
  uint64_t seed;               /* as in turnout_grouped_gemm_args, and may be the same */
  const DLTensor* seed_tensor; /* optional */
  uint32_t recipe_options;     /* turnout_recipe_option flags */
  int32_t allow_tf32;          /* nonzero lets a GPU round float32 operands to TF32 */
} turnout_grouped_gemm_weight_grad_args;

TURNOUT_API turnout_status turnout_grouped_gemm_weight_grad(const turnout_grouped_gemm_weight_grad_args* args,
                                                            const turnout_context* context);

#endif /* TURNOUT_GEMM_H_ */
