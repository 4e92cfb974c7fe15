/* What every turnout operation shares: statuses, the call context and process-wide settings.
 *
 * An operation is one function, `turnout_status turnout_NAME(const turnout_NAME_args*, const
 * turnout_context*)`. Both structs start with `struct_size`. Zero the struct, set that field to its sizeof
 * and fill in what you need: later releases only append fields, and zero always selects their default.
 *
 * Tensors are DLPack views, in CPU or CUDA memory, all on one device. Strides are in elements and not
 * negative; NULL strides mean row-major. An optional tensor is left out with NULL. Outputs must not overlap
 * inputs unless a header says that they may. No call allocates device memory or waits for the device. */
#ifndef TURNOUT_CORE_H_
#define TURNOUT_CORE_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TURNOUT_API extern "C" __attribute__((visibility("default")))
#else
#define TURNOUT_API __attribute__((visibility("default")))
#endif

typedef enum turnout_status {
  TURNOUT_OK = 0,
  TURNOUT_INVALID_VALUE = 1, /* A shape, option or value breaks a rule. Nothing was written. */
  TURNOUT_INVALID_TYPE = 2,  /* A tensor has the wrong element type. Nothing was written. */
  TURNOUT_UNSUPPORTED = 3,   /* This build or device cannot run the call. Nothing was written. */
  TURNOUT_DEVICE_ERROR = 4,  /* CUDA reported an error. */
  TURNOUT_OUT_OF_MEMORY = 5, /* Host memory ran out. */
  TURNOUT_INTERNAL_ERROR = 6
} turnout_status;

/* Where and with what scratch memory a call runs. NULL stands for a context of zeros. */
typedef struct turnout_context {
  size_t struct_size;
  /* The cudaStream_t to run on. CPU calls ignore it and return when they are done. */
  void* stream;
  /* Scratch on the tensors' device, at any alignment and with any contents, in use until the call has run. */
  void* workspace;
  size_t workspace_bytes;
  /* If set, the call only checks its arguments and stores the workspace size that it needs here. It reads no
   * tensor data and needs no GPU. The size follows from shapes, types, options and the visible cards. */
  size_t* query_workspace_bytes;
} turnout_context;

/* The message of this thread's last failed call, valid until its next one. */
TURNOUT_API const char* turnout_last_error(void);

/* The release, as "major.minor.patch". */
TURNOUT_API const char* turnout_version(void);

/* Lines of "name: value" on the build, its backends and the GPUs present, valid until this thread asks again.
 */
TURNOUT_API const char* turnout_info(void);

/* Keeps persistent kernels to `limit` SMs, so that they can run beside a collective. 0 lifts the limit. */
TURNOUT_API turnout_status turnout_set_sm_limit(int32_t limit);

/* Nonzero makes a Hopper GPU run the portable kernels that other cards get, as TURNOUT_PORTABLE=1 does. */
TURNOUT_API turnout_status turnout_force_portable(int32_t on);

/* Threads of the CPU backend. 0, the default, follows OpenMP and with it torch.set_num_threads. */
TURNOUT_API turnout_status turnout_set_num_threads(int32_t threads);

#endif /* TURNOUT_CORE_H_ */
