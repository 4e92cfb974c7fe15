/* The strided batched matrix product, in BLAS's column-major terms. docs/batched.md has the layouts of a
 * linear layer's three passes. Limits: each dimension below 2^31, and at most 2^30 with MXFP8. */
#ifndef TURNOUT_BATCHED_H_
#define TURNOUT_BATCHED_H_

#include "turnout/core.h"
#include "turnout/quant.h"

/* D[i] = alpha op(A[i]) op(B[i]) + beta C[i] for each batch i, summed in float32 and rounded once. op(A) is m
 * by k, op(B) is k by n, and C and D are m by n. Any of the sizes may be 0.
 *
 * Each tensor is only a buffer: the memory from its first element to its last. Element (row, col) of A[i] is
 * number i * stride_a + col * lda + row of `a`, and so for the others. A leading dimension is at least the
 * rows of its matrix as stored, a stride is not negative, and every element lies within the buffer. No two
 * elements of D share an address, and nothing else in `d` is written.
 *
 * C may be D, with the same leading dimension and stride: the product then accumulates in place. Otherwise
 * no element of D may be one of an input. C is not read if beta is 0, nor A and B if alpha is.
 *
 * A and B have one float type, or each is bfloat16 or MXFP8. An operand is MXFP8 if it has scales, and its
 * buffer then holds uint8 or float8 codes. There is a scale for each 32 elements along k of each *line*: a
 * row of op(A) or a column of op(B). They lie batch after batch, as turnout_quantize writes them. With n^a
 * for n rounded up to a multiple of a, and blocks = (k^32) / 32:
 *
 *   swizzled   contiguous, exactly batch_count * (lines^128) * (blocks^4) bytes
 *   compact    [batch_count, lines^128, blocks^4] where blocks are contiguous in the buffer (a row-wise copy)
 *              and [batch_count, blocks^4, lines^128] where they are not (a column-wise one), with any
 *              strides. The padding may be left out. */
typedef struct turnout_strided_batched_gemm_args {
  size_t struct_size;
  int64_t batch_count;
  int64_t m;
  int64_t n;
  int64_t k;
  float alpha; /* taken as it is: set it to 1 for a plain product */
  float beta;

  /* Nonzero hands two MXFP8 operands to Blackwell's tensor cores instead of dequantizing them to bfloat16,
   * and is TURNOUT_UNSUPPORTED on any other device. They must be swizzled, in blocks along k and not both
   * E5M2, with sizes, strides and addresses that are multiples of 16 bytes; others are still dequantized. So
   * are all, until this path has passed turnout_verify_gpu: it has never run on such a card. */
  int32_t native_mxfp8;

  const DLTensor* a; /* bfloat16, float16, float32 or MXFP8 codes */
  int64_t lda;
  int64_t stride_a;
  const DLTensor* a_scale; /* optional, uint8 or float8_e8m0fnu */
  int32_t transpose_a;     /* nonzero: A is stored k by m */
  turnout_format a_format; /* with scales: TURNOUT_FORMAT_MXFP8 or TURNOUT_FORMAT_MXFP8_E5M2 */
  int32_t a_swizzled;
  /* Nonzero: blocks run along m instead, and a line is a column of op(A). A frozen weight's one copy then
   * serves its input gradient too. */
  int32_t a_blocks_across;

  const DLTensor* b;
  int64_t ldb;
  int64_t stride_b;
  const DLTensor* b_scale;
  int32_t transpose_b; /* nonzero: B is stored n by k */
  turnout_format b_format;
  int32_t b_swizzled;
  int32_t b_blocks_across; /* nonzero: blocks run along n */

  const DLTensor* c; /* any float type; optional if beta is 0 */
  int64_t ldc;       /* may also be 0, which repeats one column: a bias */
  int64_t stride_c;

  const DLTensor* d; /* any float type */
  int64_t ldd;
  int64_t stride_d;

  int64_t allow_tf32; /* nonzero lets a GPU round float32 operands to TF32 */
} turnout_strided_batched_gemm_args;

TURNOUT_API turnout_status turnout_strided_batched_gemm(const turnout_strided_batched_gemm_args* args,
                                                        const turnout_context* context);

#endif /* TURNOUT_BATCHED_H_ */
