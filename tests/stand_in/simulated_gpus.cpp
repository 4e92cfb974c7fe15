// The library on simulated GPUs, whose kernels do nothing. The linker sends the runtime's functions here. It
// records the most shared memory that each kernel is launched with on each card.
//
// SIMULATED_CARDS lists the machine's, as in "80 90". With SIMULATED_DRIVER set to a CUDA release, such as
// 12080, the driver is too old. While SIMULATED_NO_MEMORY is set, the cards are full.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "core/call.h"

namespace {

struct Gpu {
  int compute_capability;
  int sms;
  int shared_kib;  // of a block, from the CUDA programming guide
};

constexpr std::array kGpus{Gpu{80, 108, 163}, Gpu{86, 84, 99},    Gpu{89, 142, 99},
                           Gpu{90, 132, 227}, Gpu{100, 148, 227}, Gpu{120, 170, 99}};

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> present = [] {
    std::vector<Gpu> found;
    const char* cards = std::getenv("SIMULATED_CARDS");
    std::istringstream text(cards != nullptr ? cards : "");
    for (int card = 0; text >> card;) {
      std::ranges::copy_if(kGpus, std::back_inserter(found),
                           [&](const Gpu& gpu) { return gpu.compute_capability == card; });
    }
    return found;
  }();
  return present;
}

int current = 0;
int tensors_on = -1;

// Kernels register themselves before this file's variables are initialized.
std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> registered;
  return registered;
}

std::map<std::pair<int, std::string>, size_t> most_shared_bytes;

const DLTensor* moved(const DLTensor* tensor, DLTensor& copy) {
  if (tensor == nullptr || tensors_on < 0) return tensor;
  copy = *tensor;
  copy.device = {kDLCUDA, tensors_on};
  return &copy;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, clang-diagnostic-return-type-c-linkage): the linker needs both
extern "C" {

#pragma GCC visibility push(default)
// From now on every tensor is taken to be on that GPU. With -1 they are where they are.
void simulate_tensors_on(int gpu) { tensors_on = gpu; }

// Lines of a card, its limit, a kernel and its dynamic shared memory.
const char* simulated_launches() {
  static std::string text;
  text.clear();
  for (const auto& [key, bytes] : most_shared_bytes) {
    const Gpu& gpu = gpus().at(key.first);
    text += std::to_string(gpu.compute_capability) + " " + std::to_string(gpu.shared_kib << 10) + " " +
            key.second + " " + std::to_string(bytes) + "\n";
  }
  return text.c_str();
}
#pragma GCC visibility pop

void __wrap___cudaRegisterFunction(void** /*module*/, const char* kernel, char* /*function*/,
                                   const char* name) {
  names()[kernel] = name;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** /*arguments*/) {
  size_t& most = most_shared_bytes[{current, names().at(kernel)}];
  most = std::max(most, config->dynamicSmemBytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaDriverGetVersion(int* version) {
  const char* old = std::getenv("SIMULATED_DRIVER");
  *version = old != nullptr ? std::stoi(old) : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(gpus().size());
  return std::getenv("SIMULATED_DRIVER") != nullptr ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  int count = 0;
  *device = current;
  return __wrap_cudaGetDeviceCount(&count);
}

cudaError_t __wrap_cudaSetDevice(int device) {
  current = device;
  return cudaSuccess;
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Gpu& gpu = gpus().at(device);
  const std::map<cudaDeviceAttr, int> values{{cudaDevAttrComputeCapabilityMajor, gpu.compute_capability / 10},
                                             {cudaDevAttrComputeCapabilityMinor, gpu.compute_capability % 10},
                                             {cudaDevAttrMultiProcessorCount, gpu.sms},
                                             {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.shared_kib << 10},
                                             {cudaDevAttrL2CacheSize, 40 << 20}};
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  std::snprintf(properties->name, sizeof(properties->name), "simulated");
  return cudaSuccess;
}

// Its name in CUDA 12.
cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return __wrap_cudaGetDeviceProperties(properties, device);
}

cudaError_t __wrap_cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t __wrap_cudaMallocAsync() {
  return std::getenv("SIMULATED_NO_MEMORY") != nullptr ? cudaErrorMemoryAllocation : cudaErrorNotSupported;
}

cudaError_t __wrap_cudaFuncGetAttributes() { return cudaSuccess; }
cudaError_t __wrap_cudaFuncSetAttribute() { return cudaSuccess; }
cudaError_t __wrap_cudaThreadExchangeStreamCaptureMode() { return cudaSuccess; }

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* /*name*/, void** function) {
  *function = reinterpret_cast<void*>(+[] { return 0; });
  return cudaSuccess;
}

// Call's functions that read a tensor.
#define TURNOUT_MOVE_TENSOR(symbol)                                                                \
  turnout::Tensor __real_##symbol(turnout::Call* call, const DLTensor* tensor, const char* name);  \
  turnout::Tensor __wrap_##symbol(turnout::Call* call, const DLTensor* tensor, const char* name) { \
    DLTensor copy{};                                                                               \
    return __real_##symbol(call, moved(tensor, copy), name);                                       \
  }
TURNOUT_MOVE_TENSOR(_ZN7turnout4Call5inputEPK8DLTensorPKc)
TURNOUT_MOVE_TENSOR(_ZN7turnout4Call6outputEPK8DLTensorPKc)
TURNOUT_MOVE_TENSOR(_ZN7turnout4Call14optional_inputEPK8DLTensorPKc)
TURNOUT_MOVE_TENSOR(_ZN7turnout4Call15optional_outputEPK8DLTensorPKc)

turnout::DeviceScalar __real__ZN7turnout4Call6scalarElPK8DLTensorPKc(turnout::Call*, int64_t, const DLTensor*,
                                                                     const char*);
turnout::DeviceScalar __wrap__ZN7turnout4Call6scalarElPK8DLTensorPKc(turnout::Call* call, int64_t host,
                                                                     const DLTensor* tensor,
                                                                     const char* name) {
  DLTensor copy{};
  return __real__ZN7turnout4Call6scalarElPK8DLTensorPKc(call, host, moved(tensor, copy), name);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, clang-diagnostic-return-type-c-linkage)
