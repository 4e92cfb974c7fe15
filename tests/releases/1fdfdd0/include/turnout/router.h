/* The router: scores, top-k selection, balancing losses and the bias update.
 *
 * T is the number of tokens, E of experts (at most 4096) and k of choices per token (1 to E). Logits are
 * bfloat16, float16 or float32, and all arithmetic is float32. Inputs may have any strides; outputs are
 * contiguous. A `mask` is bool or uint8 [T] and nonzero for real tokens: what the other rows hold is never
 * read into a result. Ties go to the lowest index, and NaN ranks last. */
#ifndef TURNOUT_ROUTER_H_
#define TURNOUT_ROUTER_H_

#include "turnout/core.h"

typedef enum turnout_score {
  TURNOUT_SCORE_SOFTMAX_TOPK = 0, /* softmax over the chosen k */
  TURNOUT_SCORE_SOFTMAX = 1,      /* softmax over all E */
  TURNOUT_SCORE_SIGMOID = 2,
  TURNOUT_SCORE_SQRTSOFTPLUS = 3
} turnout_score;

/* Chooses the k experts with the largest keys and gives each a weight: `scale` times its score, divided by
 * the sum of the chosen scores (plus 1e-20) if `normalize` is set. A key is the score plus `bias`; with
 * SOFTMAX_TOPK it is the logit plus `bias`. Where the logits give the same order as the keys they are
 * compared instead, so scores that saturate in float32 cause no ties.
 *
 * With groups, the experts form `num_groups` equal runs. A group's score is the sum of its `group_score_top`
 * largest keys, and only the experts of the `group_topk` best groups can be chosen.
 *
 * The slots of a masked token have id -1 and weight 0. Every output is optional. */
typedef struct turnout_route_args {
  size_t struct_size;
  const DLTensor* logits; /* [T, E] */
  int32_t k;
  turnout_score score;
  int32_t normalize;
  float scale;             /* 0 stands for 1; a factor of zero is written -0.0f */
  const DLTensor* bias;    /* optional [E], any float type */
  int32_t num_groups;      /* 0: no groups */
  int32_t group_topk;      /* required with num_groups */
  int32_t group_score_top; /* 0: max(1, k / group_topk) */
  const DLTensor* mask;    /* optional [T] */
  /* Optional [T, k], int32 or int64: these are weighed instead of a selection, and bias and groups have no
   * effect. They may repeat. One outside [0, E) is a dropped slot, with id -1 and weight 0. */
  const DLTensor* given_ids;
  const DLTensor* ids;           /* [T, k] int32, by falling key */
  const DLTensor* weights;       /* [T, k] float32 */
  const DLTensor* counts;        /* [E] int32: the slots that each expert got */
  const DLTensor* chosen_logits; /* [T, k] float32, for the backward pass */
  /* The same choice in dense forms, which do not go with given_ids. */
  const DLTensor* dense_weights; /* [T, E] of the logits' type, zero where not chosen */
  const DLTensor* map;           /* [T, E] bool or uint8 */
  const DLTensor* bitmap;        /* [T, ceil(E / 8)] uint8: expert e is bit e % 8 of byte e / 8 */
} turnout_route_args;

TURNOUT_API turnout_status turnout_route(const turnout_route_args* args, const turnout_context* context);

/* The gradient of turnout_route's weights. The choice is a constant, and a dropped slot adds nothing. */
typedef struct turnout_route_backward_args {
  size_t struct_size;
  turnout_score score;
  int32_t normalize;
  float scale;
  int32_t distinct_ids;          /* nonzero promises that no id repeats in a row, as after a selection */
  const DLTensor* ids;           /* [T, k] int32 or int64 */
  const DLTensor* chosen_logits; /* [T, k] float32 */
  const DLTensor* logits;        /* [T, E]; needed only for SOFTMAX without normalize */
  /* One of these two, of any float type. */
  const DLTensor* grad_weights;       /* [T, k] */
  const DLTensor* grad_dense_weights; /* [T, E] */
  const DLTensor* grad_logits;        /* output [T, E] */
} turnout_route_backward_args;

TURNOUT_API turnout_status turnout_route_backward(const turnout_route_backward_args* args,
                                                  const turnout_context* context);

/* A token's probabilities are its scores divided by their sum over all E (plus 1e-20); both kinds of softmax
 * give the softmax over all E. The maps mark its k largest logits. */
typedef struct turnout_router_probabilities_args {
  size_t struct_size;
  const DLTensor* logits; /* [T, E] */
  int32_t k;
  turnout_score score;
  const DLTensor* probabilities; /* output [T, E] float32 */
  const DLTensor* map;           /* optional outputs, as in turnout_route */
  const DLTensor* bitmap;
} turnout_router_probabilities_args;

TURNOUT_API turnout_status turnout_router_probabilities(const turnout_router_probabilities_args* args,
                                                        const turnout_context* context);

typedef struct turnout_router_probabilities_backward_args {
  size_t struct_size;
  const DLTensor* logits; /* [T, E] */
  turnout_score score;
  const DLTensor* grad_probabilities; /* [T, E] */
  const DLTensor* grad_logits;        /* output [T, E] */
} turnout_router_probabilities_backward_args;

TURNOUT_API turnout_status turnout_router_probabilities_backward(
    const turnout_router_probabilities_backward_args* args, const turnout_context* context);

/* loss = coeff E / (k N^2) * sum over real tokens t and experts e of counts[e] probabilities[t, e], which is
 * `coeff` for uniform routing. The probabilities are never stored. With `num_sequences` = B, the rows are B
 * equal runs, each with counts and an N of its own, and the loss is the mean over them.
 *
 * One call computes `loss`, `grad_logits` or both. The gradient treats the counts as constants, so a backward
 * call passes the forward call's `own_counts` as `counts`. */
typedef struct turnout_balance_loss_args {
  size_t struct_size;
  const DLTensor* logits; /* [T, E] */
  int32_t k;
  turnout_score score;
  float coeff;
  int64_t num_sequences; /* 0: the whole batch */
  const DLTensor* mask;  /* optional [T] */
  /* Optional [E], or [B, E] with num_sequences: int16, int32, int64 or any float type. Without it, each real
   * token's k largest logits are counted. */
  const DLTensor* counts;
  /* N is the sum of these two, and at least 1. With neither it is the number of real tokens. */
  int64_t total_tokens;
  const DLTensor* total_tokens_tensor; /* optional integer scalar */
  const DLTensor* loss;                /* optional output scalar, any float type */
  const DLTensor* own_counts;          /* optional output without `counts`: what was counted, as int32 */
  const DLTensor* grad_loss;           /* optional scalar that multiplies grad_logits */
  const DLTensor* grad_logits;         /* optional output [T, E] */
} turnout_balance_loss_args;

TURNOUT_API turnout_status turnout_balance_loss(const turnout_balance_loss_args* args,
                                                const turnout_context* context);

/* The same loss from stored probabilities. C is a multiple of E, so that several sequences can lie side by
 * side; their losses are added. */
typedef struct turnout_dense_balance_loss_args {
  size_t struct_size;
  const DLTensor* probabilities; /* [R, C]; needed only for `loss` */
  const DLTensor* counts;        /* [C] */
  int32_t num_experts;
  int32_t k;
  float coeff;
  int64_t total_tokens; /* this or the tensor is required */
  const DLTensor* total_tokens_tensor;
  const DLTensor* loss;               /* optional output scalar */
  const DLTensor* grad_loss;          /* optional scalar that multiplies grad_probabilities */
  const DLTensor* grad_probabilities; /* optional output [R, C] */
} turnout_dense_balance_loss_args;

TURNOUT_API turnout_status turnout_dense_balance_loss(const turnout_dense_balance_loss_args* args,
                                                      const turnout_context* context);

/* loss = coeff * the mean over real tokens of logsumexp(logits[t])^2, or 0 if there are none. */
typedef struct turnout_z_loss_args {
  size_t struct_size;
  const DLTensor* logits; /* [T, E] */
  float coeff;
  const DLTensor* mask;        /* optional [T] */
  const DLTensor* loss;        /* optional output scalar, any float type */
  const DLTensor* grad_loss;   /* optional scalar that multiplies grad_logits */
  const DLTensor* grad_logits; /* optional output [T, E] */
} turnout_z_loss_args;

TURNOUT_API turnout_status turnout_z_loss(const turnout_z_loss_args* args, const turnout_context* context);

/* out[e] = bias[e] + rate * sign(mean(counts) - counts[e]), in each row. `out` may be `bias` itself. */
typedef struct turnout_update_bias_args {
  size_t struct_size;
  const DLTensor* bias;   /* [E] or [layers, E], any float type */
  const DLTensor* counts; /* of the same shape: int16, int32, int64 or any float type */
  float rate;
  const DLTensor* out; /* of the same shape, any float type */
} turnout_update_bias_args;

TURNOUT_API turnout_status turnout_update_bias(const turnout_update_bias_args* args,
                                               const turnout_context* context);

#endif /* TURNOUT_ROUTER_H_ */
