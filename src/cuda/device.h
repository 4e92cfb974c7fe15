// What host code needs to know about GPUs. No CUDA header is needed to include this.
#pragma once

#include <string>

namespace turnout::cuda {

inline constexpr int kOldestCapability = 80;

struct DeviceInfo {
  int index;
  int compute_capability;  // 90 for 9.0
  int sm_count;
  int max_shared_bytes;  // per block, after opting in
  int l2_bytes;
};

const DeviceInfo& current_device();

// The current device's SMs, within turnout_set_sm_limit. Persistent kernels size their grids by it.
int usable_sms();

// Lines for turnout_info. Works without a driver.
std::string describe_devices(const char* (*backend_name)(int compute_capability));

}  // namespace turnout::cuda
