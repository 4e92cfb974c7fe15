#include "cuda/launch.h"

#include <array>
#include <map>
#include <utility>

#include "core/error.h"
#include "cuda/check.h"
#include "cuda/device.h"

namespace turnout::cuda {
namespace {

// Raises a kernel's limit of shared memory on its first launch: to all there is, so that threads that launch
// it at different sizes cannot disagree. The limit holds in every context of the device, also after a reset.
// Returns whether the code that was loaded waits for the kernel before it, which code from the PTX of an
// older card does not.
bool prepare(const void* kernel, const DeviceInfo& device) {
  thread_local std::map<std::pair<const void*, int>, bool> prepared;
  if (const auto found = prepared.find({kernel, device.index}); found != prepared.end()) return found->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.max_shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared memory limit");
  return prepared[{kernel, device.index}] = attributes.ptxVersion >= 90;
}

}  // namespace

void launch_erased(const void* kernel, const LaunchShape& shape, void* stream, void** arguments) {
  if (shape.blocks == 0) return;
  require(shape.blocks <= INT32_MAX, "the work must fit in 2^31 thread blocks, got ", shape.blocks);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (prepare(kernel, current_device())) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace turnout::cuda
