// One call of the C API. An operation's body has three steps:
//
//   return run_call("turnout_name", args, context, [](Call& call, const turnout_name_args& args) {
//     const Tensor x = call.input(args.x, "x").expect_float();   // 1. read and check the arguments
//     float* sums = call.scratch<float>(x.size(0));               // 2. carve the workspace
//     if (!call.ready()) return;                                  //    (a size query ends here)
//     compute(call.queue(), x.matrix(), sums);                    // 3. run
//   });
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/error.h"
#include "core/queue.h"
#include "core/tensor.h"

namespace turnout {

class Call {
 public:
  explicit Call(const turnout_context* context);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // The first tensor fixes the device; the others must be on it.
  Tensor input(const DLTensor* tensor, const char* name);
  Tensor output(const DLTensor* tensor, const char* name);
  Tensor optional_input(const DLTensor* tensor, const char* name);
  Tensor optional_output(const DLTensor* tensor, const char* name);
  DeviceScalar scalar(int64_t host, const DLTensor* device, const char* name);

  // Uncleared and 256-byte aligned. Never null, so that a query takes the same branches as a run. The amounts
  // must follow from shapes, types, options and the kind of device, never from strides, addresses or the GPU.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(take_scratch(count, sizeof(T)));
  }

  // Ends the checks. False for a size query; otherwise the workspace is large enough and the device current.
  // A query also asks for `wished_bytes` after the last piece of scratch, which a call can do without.
  bool ready(size_t wished_bytes = 0);
  // After ready(): how far the workspace goes beyond the last piece of scratch.
  size_t spare_bytes() const;

  const Queue& queue() const { return queue_; }

  // After ready(): whether values in device memory are to be checked, as on the CPU and with TURNOUT_CHECK=1.
  bool checks_values() const;
  // Integers or one-byte flags from the device, in row-major order. On the GPU this waits for the stream.
  std::vector<int64_t> read_indices(const Matrix& values) const;
  int64_t read_scalar(const DeviceScalar& scalar) const;

 private:
  bool is_query() const { return context_.query_workspace_bytes != nullptr; }
  void* take_scratch(int64_t count, size_t element_bytes);

  turnout_context context_{};
  Queue queue_;
  DLDevice device_{};
  const char* device_owner_ = nullptr;
  size_t scratch_bytes_ = 0;
  std::optional<int> previous_gpu_;
};

// Copies a struct from a caller of any release: missing fields become zero, and unknown ones must be zero.
void read_versioned(const void* from, void* to, size_t known_bytes, const char* name);

template <typename Args, typename Body>
turnout_status run_call(const char* operation, const Args* args, const turnout_context* context,
                        Body&& body) {
  return guarded(operation, [&] {
    Args current{};
    read_versioned(args, &current, sizeof(Args), "args");
    Call call(context);
    body(call, current);
  });
}

}  // namespace turnout
