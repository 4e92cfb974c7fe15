#include "cuda/device.h"

#include <cuda.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "core/error.h"
#include "core/queue.h"
#include "core/settings.h"
#include "cuda/check.h"
#include "cuda/runtime.h"

namespace turnout::cuda {
namespace {

std::string release_of(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// CUDA's own words, except where the user has something to install.
std::string explain(cudaError_t result) {
  if (result == cudaErrorNoKernelImageForDevice)
    return "this build has no code for the GPU: build turnout with the GPU in TURNOUT_CUDA_ARCHITECTURES";
  if (result != cudaErrorInsufficientDriver && result != cudaErrorUnsupportedPtxVersion &&
      result != cudaErrorCallRequiresNewerDriver)
    return cudaGetErrorString(result);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no driver";
  return "the driver is too old for this build: it supports CUDA " + release_of(driver) +
         ", and turnout was built with CUDA " + release_of(CUDART_VERSION) +
         ". Update the driver (CUDA 13 needs release 580), or build turnout with an older CUDA toolkit, "
         "12.8 at least";
}

DeviceInfo query_device(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), "reading a device attribute");
    return value;
  };
  return {index,
          10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
          attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrL2CacheSize)};
}

const std::vector<DeviceInfo>& all_devices() {
  static const std::vector<DeviceInfo> devices = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count), "looking for GPUs");
    std::vector<DeviceInfo> found(count);
    for (int index = 0; index < count; ++index) found[index] = query_device(index);
    return found;
  }();
  return devices;
}

}  // namespace

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the next, unrelated call would report it again
  const std::string message = std::string("CUDA failed while ") + doing + ": " + explain(result);
  if (result == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  fail(TURNOUT_DEVICE_ERROR, message);
}

void* driver_function(const char* name) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr),
        "looking up a function of the driver");
  if (found == nullptr) fail(TURNOUT_UNSUPPORTED, "the driver has no ", name);
  return found;
}

const DeviceInfo& current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "reading the current device");
  return all_devices().at(index);
}

int usable_sms() {
  const int limit = settings().sm_limit;
  const int present = current_device().sm_count;
  return limit > 0 ? std::min(limit, present) : present;
}

std::span<const DeviceInfo> visible_devices() {
  static const bool has_any = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) == cudaSuccess) return count > 0;
    cudaGetLastError();
    return false;
  }();
  return has_any ? std::span(all_devices()) : std::span<const DeviceInfo>();
}

std::string describe_devices(const char* (*backend_name)(int compute_capability)) {
  std::ostringstream text;
  text << "cuda runtime: " << release_of(CUDART_VERSION) << "\n";
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    cudaGetLastError();
    text << "gpus: none (" << explain(result) << ")\n";
    return text.str();
  }
  for (const DeviceInfo& device : all_devices()) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device.index), "reading device properties");
    text << "gpu " << device.index << ": " << properties.name << ", sm_" << device.compute_capability << ", "
         << device.sm_count << " SMs, " << backend_name(device.compute_capability) << " backend\n";
  }
  return text.str();
}

}  // namespace turnout::cuda

namespace turnout::gpu {

using namespace cuda;

namespace {

// cudaSetDevice replaces a green context, or one of the caller's own, with the primary one.
thread_local CUcontext callers_context = nullptr;
thread_local decltype(&cuCtxSetCurrent) set_context = nullptr;

}  // namespace

std::optional<int> switch_device(int index) {
  const std::vector<DeviceInfo>& devices = all_devices();
  require(index >= 0 && index < std::ssize(devices), "tensors must be on one of the ", devices.size(),
          " GPUs present, got cuda:", index);
  if (devices[index].compute_capability < kOldestCapability) {
    fail(TURNOUT_UNSUPPORTED, "the GPU must have compute capability 8.0 or later, got ",
         devices[index].compute_capability / 10.0);
  }
  const int previous = current_device().index;
  static const auto get_context =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  if (set_context == nullptr)
    set_context = reinterpret_cast<decltype(set_context)>(driver_function("cuCtxSetCurrent"));
  CUcontext context = nullptr;
  if (get_context(&context) != CUDA_SUCCESS) context = nullptr;
  if (previous != index) callers_context = context;
  // A new thread has no context yet, and the driver's own functions need one.
  if (previous != index || context == nullptr) check(cudaSetDevice(index), "selecting the device");
  return previous == index ? std::nullopt : std::optional(previous);
}

void restore_device(int index) noexcept {
  cudaSetDevice(index);
  if (callers_context != nullptr) set_context(callers_context);
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(void* host, const void* device, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream)),
        "copying to the host");
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the stream");
}

}  // namespace turnout::gpu
