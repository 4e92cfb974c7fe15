// The rest of what host code asks of the CUDA runtime. No CUDA header is needed to include this.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "core/error.h"
#include "cuda/device.h"

namespace turnout::cuda {

// The one device error that says nothing of the next attempt.
struct OutOfMemory : Error {
  explicit OutOfMemory(const std::string& message) : Error(TURNOUT_DEVICE_ERROR, message) {}
};

// None if there is no driver. It makes no context.
std::span<const DeviceInfo> visible_devices();

// Lets this thread make a handle, load kernels and allocate while a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  int previous_mode_;
};

// Taken and freed in stream order, since cudaFree would wait for every stream, a collective's too.
std::shared_ptr<void> allocate(size_t bytes, void* stream);

void copy_to_device(void* device, const void* host, size_t bytes, void* stream);

}  // namespace turnout::cuda
