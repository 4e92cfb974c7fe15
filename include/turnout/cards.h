/* The paths that have never run on the cards that they are for, and the trial by which they earn their use.
 * docs/cards.md says what runs on each card. */
#ifndef TURNOUT_CARDS_H_
#define TURNOUT_CARDS_H_

#include "turnout/core.h"

/* Flags. All of these go to cuBLASLt, on Blackwell's data-center cards. */
typedef enum turnout_path {
  TURNOUT_PATH_GROUPED = 1,       /* large grouped products in bfloat16 and float16 */
  TURNOUT_PATH_GROUPED_MXFP8 = 2, /* the same under the MXFP8 recipe */
  TURNOUT_PATH_BATCHED_MXFP8 = 4  /* turnout_strided_batched_gemm with native_mxfp8 */
} turnout_path;

/* Compares each path that a GPU could take with turnout's own kernels, on a few small products. From then on,
 * calls on that GPU take the paths that agreed. Without this call they take none. The Python package makes it
 * by itself.
 *
 * The trial runs once for each GPU, and later calls only repeat its verdict. Unlike an operation, it
 * allocates about 40 MiB on the GPU for a moment and waits for `stream`. It is put off if that stream is
 * being captured. If that memory is not free, the warning says so, and a call at least a second later tries
 * again. On a GPU that has no such paths, nothing runs. */
typedef struct turnout_verdict {
  size_t struct_size;  /* set by the caller */
  uint32_t offered;    /* the turnout_path flags that this kind of card has */
  uint32_t passed;     /* those of them that are in use */
  const char* warning; /* why the others failed and what to install, or NULL; valid until the process ends */
} turnout_verdict;

TURNOUT_API turnout_status turnout_verify_gpu(int32_t device, void* stream, turnout_verdict* verdict);

#endif /* TURNOUT_CARDS_H_ */
