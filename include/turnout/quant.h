/* Quantization to MXFP8, MXFP4, NVFP4 and FP8, with TransformerEngine's bytes, and to INT4. docs/formats.md
 * has the arithmetic and the scale layouts. Limits: 8192 splits (4096 from a host list), and 2^30 rows or
 * columns. */
#ifndef TURNOUT_QUANT_H_
#define TURNOUT_QUANT_H_

#include "turnout/core.h"

typedef enum turnout_format {
  TURNOUT_FORMAT_MXFP8 = 0, /* E4M3, with an E8M0 scale per 1x32 block */
  TURNOUT_FORMAT_MXFP8_E5M2 = 1,
  TURNOUT_FORMAT_MXFP4 = 2, /* E2M1, with an E8M0 scale per 1x32 block */
  TURNOUT_FORMAT_NVFP4 = 3, /* E2M1, with an E4M3 scale per 1x16 (default) or 16x16 block and a global one */
  TURNOUT_FORMAT_FP8 = 4,   /* E4M3, with a float32 scale per part (default), row, 1x128 or 128x128 */
  TURNOUT_FORMAT_FP8_E5M2 = 5,
  TURNOUT_FORMAT_INT4 = 6 /* 0 to 15, with a 16-bit scale per 1x32 (default), 1x64 or 1x128 block */
} turnout_format;

/* As `block_cols`, beside a `block_rows` of 1: FP8 with one scale for each row. */
#define TURNOUT_WHOLE_ROW (-1)

/* How a tensor divides into parts: matrices that are each quantized as if alone. */
typedef enum turnout_arrangement {
  TURNOUT_ARRANGEMENT_WHOLE = 0,       /* [rows, cols] is one part */
  TURNOUT_ARRANGEMENT_BATCHES = 1,     /* [num_parts, rows, cols] */
  TURNOUT_ARRANGEMENT_INTERLEAVED = 2, /* [rows, num_parts, cols] */
  TURNOUT_ARRANGEMENT_SPLITS = 3       /* [rows, cols], each part a run of rows that `offsets` gives */
} turnout_arrangement;

typedef enum turnout_scale_rule {
  TURNOUT_SCALE_RULE_UP = 0,      /* TransformerEngine's rule for the format; MX scales round up */
  TURNOUT_SCALE_RULE_FLOOR = 1,   /* MX formats: the OCP specification's, under which elements may saturate */
  TURNOUT_SCALE_RULE_DEEPGEMM = 2 /* E4M3 FP8 in blocks: max(amax, 1e-4) / 448 */
} turnout_scale_rule;

/* How a product quantizes its operands in each pass, in blocks along its sum and each group by itself.
 * docs/quantized-products.md has the details. */
typedef enum turnout_recipe {
  TURNOUT_RECIPE_NONE = 0,
  TURNOUT_RECIPE_MXFP8 = 1,
  TURNOUT_RECIPE_NVFP4 = 2,    /* 16x16 weights, Hadamard column copies, stochastically rounded gradients */
  TURNOUT_RECIPE_FP8 = 3,      /* a scale per matrix; E5M2 gradients */
  TURNOUT_RECIPE_FP8_BLOCK = 4 /* powers of two, per 128x128 of a weight and per 1x128 of the others */
} turnout_recipe;

/* Flags that vary a recipe. One that does not apply to it is refused. */
typedef enum turnout_recipe_option {
  TURNOUT_RECIPE_E5M2_GRADIENTS = 1,         /* MXFP8 and FP8_BLOCK */
  TURNOUT_RECIPE_E4M3_GRADIENTS = 2,         /* FP8 */
  TURNOUT_RECIPE_NO_STOCHASTIC_ROUNDING = 4, /* NVFP4 */
  TURNOUT_RECIPE_NO_HADAMARD = 8,            /* NVFP4 */
  TURNOUT_RECIPE_LINE_WEIGHTS = 16,          /* NVFP4: weights in 1x16 blocks */
  TURNOUT_RECIPE_OTHER_SCALES = 32           /* powers of two in FP8, and any float32 in FP8_BLOCK */
} turnout_recipe_option;

/* A quantized tensor: a row-wise copy (blocks along a row), a column-wise copy, or both. A copy is present if
 * its data is. With b the block's length, the buffers of one [M, K] part are:
 *
 *              row_data       col_data       row_scale                col_scale
 *   MXFP8      [M, K]         [M, K]         [M^128, (K/b)^4]         [(M/b)^4, K^128]
 *   4-bit      [M, K/2]       [K, M/2]       [M^128, (K/b)^4]         [K^128, (M/b)^4]
 *   FP8        [M, K]         [K, M]         [1]                      [1]
 *   1x128      [M, K]         [K, M]         [K/b, M^4]               [M/b, K^4]
 *   128x128    [M, K]         [K, M]         [M/b, (K/b)^4]           [K/b, (M/b)^4]
 *   FP8 rows   [M, K]         none           [M, 1]                   none
 *   INT4       [M, K/2]       none           [M, K/b]                 none
 *
 * where division rounds up and n^a is n rounded up to a multiple of a. Under `hadamard`, col_data is
 * [K, (M^16)/2]. Data is uint8 or the matching float8 type, with stride 1 on its last axis. So are scales,
 * except FP8's, which are float32, and INT4's, which are float16 or bfloat16. Scales are contiguous, and
 * 4-byte aligned where written. Compact ones that are only read, and not split, may have any strides and
 * leave out their padding, as checkpoints do. The last two formats are for weights, and have no splits.
 *
 * With batches, [M, ...] data is arranged like the tensor, and all other buffers gain a leading num_parts
 * axis.
 *
 * With splits, all buffers are contiguous. [M, ...] data covers all rows, and an FP8 scale per part is
 * [num_parts, 1]. The others are [bands, n]: n is the size of that buffer for 128 rows, and bands is
 * (rows + 127 * max(1, min(num_parts, rows))) / 128, rounded down. A split of m rows takes m/128 bands, and
 * its own array starts at the first of them. The rows of its [K, ...] data are padded to (m^128) elements. */
typedef struct turnout_quantized {
  size_t struct_size;
  turnout_format format;
  turnout_arrangement arrangement;
  int32_t block_rows; /* both 0 for the format's default */
  int32_t block_cols;
  int32_t swizzled; /* nonzero: 8-bit scales lie in the 128x4 tiles that Blackwell reads */
  int32_t hadamard; /* nonzero: NVFP4's column-wise copy holds the random Hadamard transform of the values */
  int32_t transposed; /* nonzero: each part stands for its [cols, rows] transpose. Whole or batches only */
  int64_t num_parts;  /* 0 for a whole tensor */
  int64_t rows;
  int64_t cols;
  const DLTensor*
      offsets; /* splits: int32 [2, num_parts + 1], each one's first row and first band, and the ends */

  const DLTensor* row_data;
  const DLTensor* row_scale;
  /* NVFP4 has one of these three, float32 [parts], which make a block's scale s into s * amax / 2688,
   * s * multiplier or s / divisor. Where only read, it may be [parts, n] for n equal runs of each part's
   * rows, such as the gate and up halves of a weight. */
  const DLTensor* row_amax;
  const DLTensor* row_multiplier;
  const DLTensor* row_divisor;

  const DLTensor* col_data;
  const DLTensor* col_scale;
  const DLTensor* col_amax; /* NVFP4: float32 [parts] */

  int64_t unsigned_hadamard; /* nonzero, beside `hadamard`: the transform has no random signs */

  /* INT4, optional: uint8 from 0 to 16, with the shape of `row_scale` and the same rule for strides. An
   * element is (code - zero point) * scale, where the zero point is 8 if they are left out. */
  const DLTensor* row_zero_point;
} turnout_quantized;

/* Writes every byte of out's buffers, `offsets` included; padding and rows past the last split are zero.
 *
 * On the GPU a negative size in `sizes` counts as 0 and sizes are cut at the last row. On the CPU, with
 * TURNOUT_CHECK=1, and always in `host_sizes`, each of these is TURNOUT_INVALID_VALUE. */
typedef struct turnout_quantize_args {
  size_t struct_size;
  const DLTensor* x;         /* as `out` arranges it: bfloat16, or float16 or float32 without `hadamard` */
  const DLTensor* sizes;     /* splits: int32 or int64 [num_parts], the rows of each */
  const int64_t* host_sizes; /* or the same in host memory, read before the call returns */
  int64_t num_host_sizes;
  turnout_scale_rule scale_rule;
  int32_t pow2;       /* nonzero: FP8 scales are powers of two */
  int32_t stochastic; /* nonzero: E2M1 elements round at random, by the seed and their place in their part */
  uint64_t seed;
  const DLTensor* seed_tensor; /* optional, one 32-bit or 64-bit integer, added to the seed modulo 2^64 */
  const turnout_quantized* out;
} turnout_quantize_args;

TURNOUT_API turnout_status turnout_quantize(const turnout_quantize_args* args,
                                            const turnout_context* context);

/* Decodes one copy in float32 and rounds once to out's type. Rows past the last split are zero. */
typedef struct turnout_dequantize_args {
  size_t struct_size;
  const turnout_quantized* quantized;
  int32_t columnwise;  /* nonzero decodes the column-wise copy, and undoes its Hadamard transform */
  const DLTensor* out; /* as `quantized` arranges it, any float type */
} turnout_dequantize_args;

TURNOUT_API turnout_status turnout_dequantize(const turnout_dequantize_args* args,
                                              const turnout_context* context);

/* Writes the 8-bit scales of one copy again, compact or swizzled, each part padded with zeros by itself. */
typedef struct turnout_convert_scales_args {
  size_t struct_size;
  const turnout_quantized* quantized;
  int32_t columnwise;  /* nonzero takes the column-wise copy */
  int32_t swizzle;     /* the layout of `out` */
  const DLTensor* out; /* of that copy's padded scale shape */
} turnout_convert_scales_args;

TURNOUT_API turnout_status turnout_convert_scales(const turnout_convert_scales_args* args,
                                                  const turnout_context* context);

#endif /* TURNOUT_QUANT_H_ */
