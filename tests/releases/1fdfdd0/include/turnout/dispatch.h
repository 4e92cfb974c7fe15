/* Sorting tokens by expert, and moving rows there and back. Slot t * k + j is choice j of token t.
 *
 * Ids and indices are int32 or int64, and weights any float type. Rows are bfloat16, float16 or float32, or
 * of any type where they are only copied. Sums are float32, in the order of the slots, and rounded once.
 *
 * On the GPU an index out of range reads as a row of zeros and gets no gradient, and a range is cut to the
 * rows that exist. On the CPU, and with TURNOUT_CHECK=1, each of these is TURNOUT_INVALID_VALUE. Limits: 8192
 * local experts, and the number of slots and each dimension below 2^31. */
#ifndef TURNOUT_DISPATCH_H_
#define TURNOUT_DISPATCH_H_

#include "turnout/core.h"

/* Sorts the slots by local expert, and by slot within an expert. With L local experts a slot is kept if
 * 0 <= id - expert_offset < L. Any other id is a dropped slot, and never an error. */
typedef struct turnout_plan_args {
  size_t struct_size;
  const DLTensor* ids; /* [T, k] */
  int64_t expert_offset;
  const DLTensor* expert_offset_tensor; /* optional integer scalar, added to expert_offset */
  const DLTensor* order;                /* [T * k], int32, contiguous: each row's slot, dropped slots last */
  const DLTensor* position;    /* [T, k], int32, contiguous: each slot's row, or -1 if it is dropped */
  const DLTensor* group_sizes; /* [L], int32, contiguous: each local expert's rows */
} turnout_plan_args;

TURNOUT_API turnout_status turnout_plan(const turnout_plan_args* args, const turnout_context* context);

/* out[position[t][j]] = x[t] for each kept slot. Every other row of `out` is zero.
 *
 * A plan may be cut short or padded: `order` names the slot of each row that has one, and holds -1 or a
 * dropped slot for the others. The gradient is turnout_combine without weights. */
typedef struct turnout_dispatch_args {
  size_t struct_size;
  const DLTensor* x;        /* [T, width] */
  const DLTensor* order;    /* [rows] */
  const DLTensor* position; /* [T, k] */
  const DLTensor* out;      /* [rows, width], of x's type */
} turnout_dispatch_args;

TURNOUT_API turnout_status turnout_dispatch(const turnout_dispatch_args* args,
                                            const turnout_context* context);

/* out[t] = the sum over t's kept slots of weights[t][j] * rows[position[t][j]]. */
typedef struct turnout_combine_args {
  size_t struct_size;
  const DLTensor* rows;     /* [rows, width] */
  const DLTensor* position; /* [T, k] */
  const DLTensor* weights;  /* optional [T, k] */
  const DLTensor* out;      /* [T, width], of the type of `rows` */
} turnout_combine_args;

TURNOUT_API turnout_status turnout_combine(const turnout_combine_args* args, const turnout_context* context);

/* The gradients of turnout_combine, at least one of the two. Those of dropped slots and their rows are zero.
 */
typedef struct turnout_combine_backward_args {
  size_t struct_size;
  const DLTensor* grad_out;     /* [T, width] */
  const DLTensor* rows;         /* [rows, width], of grad_out's type; may be left out with grad_weights */
  const DLTensor* order;        /* [rows] */
  const DLTensor* position;     /* [T, k] */
  const DLTensor* weights;      /* optional [T, k] */
  const DLTensor* grad_rows;    /* optional [rows, width], of grad_out's type */
  const DLTensor* grad_weights; /* optional [T, k] */
} turnout_combine_backward_args;

TURNOUT_API turnout_status turnout_combine_backward(const turnout_combine_backward_args* args,
                                                    const turnout_context* context);

/* out[i] = weights[i] * x[indices[i]] for start <= i < end. Indices may repeat, and those outside the range
 * are not read. The work follows the range, apart from zeroing the other rows. */
typedef struct turnout_ragged_gather_args {
  size_t struct_size;
  const DLTensor* x;       /* [rows, width] */
  const DLTensor* indices; /* [n] */
  const DLTensor* weights; /* optional [n] */
  int64_t start;
  const DLTensor* start_tensor; /* optional integer scalar, added to start */
  int64_t end;                  /* the range ends at n if this and the next two fields are all zero */
  const DLTensor* end_tensor;   /* optional integer scalar, added to end */
  int32_t has_end;              /* nonzero makes an `end` of 0 mean row 0 */
  int32_t skip_zero_fill;       /* nonzero leaves the rows outside the range unwritten instead of zero */
  const DLTensor* out;          /* [n, width], of x's type */
} turnout_ragged_gather_args;

TURNOUT_API turnout_status turnout_ragged_gather(const turnout_ragged_gather_args* args,
                                                 const turnout_context* context);

/* The gradients of turnout_ragged_gather, at least one of the two. Rows of grad_out outside the range are not
 * read. The other fields are those of the forward call. */
typedef struct turnout_ragged_gather_backward_args {
  size_t struct_size;
  const DLTensor* grad_out; /* [n, width] */
  const DLTensor* x;        /* of grad_out's type; may be left out with grad_weights */
  const DLTensor* indices;
  const DLTensor* weights;
  int64_t start;
  const DLTensor* start_tensor;
  int64_t end;
  const DLTensor* end_tensor;
  int32_t has_end;
  const DLTensor* grad_x;       /* optional [rows, width], of grad_out's type */
  const DLTensor* grad_weights; /* optional [n] */
} turnout_ragged_gather_backward_args;

TURNOUT_API turnout_status turnout_ragged_gather_backward(const turnout_ragged_gather_backward_args* args,
                                                          const turnout_context* context);

/* out[t] = the sum of weights[i] * x[indices[i]] over the valid i in [t * group_size, (t + 1) * group_size).
 * The index, weight and row of an entry that is not valid may hold anything. */
typedef struct turnout_ragged_gather_reduce_args {
  size_t struct_size;
  const DLTensor* x;       /* [rows, width] */
  const DLTensor* indices; /* [n] */
  const DLTensor* weights; /* optional [n] */
  const DLTensor* valid;   /* optional [n], bool or uint8 */
  int64_t group_size;      /* positive, and divides n */
  const DLTensor* out;     /* [n / group_size, width], of x's type */
} turnout_ragged_gather_reduce_args;

TURNOUT_API turnout_status turnout_ragged_gather_reduce(const turnout_ragged_gather_reduce_args* args,
                                                        const turnout_context* context);

/* The gradients of turnout_ragged_gather_reduce, at least one of the two. The other fields are those of the
 * forward call. */
typedef struct turnout_ragged_gather_reduce_backward_args {
  size_t struct_size;
  const DLTensor* grad_out; /* [n / group_size, width] */
  const DLTensor* x;        /* of grad_out's type; may be left out with grad_weights */
  const DLTensor* indices;
  const DLTensor* weights;
  const DLTensor* valid;
  int64_t group_size;
  const DLTensor* grad_x;       /* optional [rows, width], of grad_out's type */
  const DLTensor* grad_weights; /* optional [n] */
} turnout_ragged_gather_reduce_backward_args;

TURNOUT_API turnout_status turnout_ragged_gather_reduce_backward(
    const turnout_ragged_gather_reduce_backward_args* args, const turnout_context* context);

#endif /* TURNOUT_DISPATCH_H_ */
