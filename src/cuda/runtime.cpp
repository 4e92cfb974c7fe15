#include "cuda/runtime.h"

#include "cuda/check.h"

namespace turnout::cuda {

RelaxedCapture::RelaxedCapture() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "setting the capture mode");
  previous_mode_ = mode;
}

RelaxedCapture::~RelaxedCapture() {
  auto mode = static_cast<cudaStreamCaptureMode>(previous_mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

std::shared_ptr<void> allocate(size_t bytes, void* stream) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, static_cast<cudaStream_t>(stream)), "allocating");
  return {memory, [stream](void* freed) { cudaFreeAsync(freed, static_cast<cudaStream_t>(stream)); }};
}

void copy_to_device(void* device, const void* host, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)),
        "copying to the device");
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the stream");
}

}  // namespace turnout::cuda
