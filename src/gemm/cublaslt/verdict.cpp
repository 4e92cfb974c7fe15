#include "gemm/cublaslt/verdict.h"

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <vector>

#include "core/settings.h"
#include "cuda/lt/batched.h"
#include "cuda/runtime.h"
#include "gemm/cublaslt/trial.h"

namespace turnout::gemm::cublaslt {
namespace {

constexpr const char* kPutOff =
    "turnout could not yet try cuBLASLt on this GPU, for lack of about 40 MiB of free memory. It will try "
    "again, and until then it uses its own kernels, which are slower there.";

struct Verdict {
  std::mutex mutex;
  std::chrono::steady_clock::time_point next_attempt;
  std::atomic<bool> lacked_memory = false;
  std::atomic<bool> is_given = false;
  // Set before it is given.
  uint32_t passed = 0;
  std::string warning;
};

std::span<const cuda::DeviceInfo> devices() {
  if constexpr (kWithCuda) return cuda::visible_devices();
  return {};
}

Verdict& verdict_of(int device) {
  // Never destroyed, since callers keep its texts.
  static auto* const verdicts = new std::vector<Verdict>(devices().size());
  return verdicts->at(device);
}

#if TURNOUT_WITH_CUDA
struct Path {
  turnout_path flag;
  const char* products;
  size_t least_release;
};

constexpr std::array kPaths{
    Path{TURNOUT_PATH_GROUPED, "grouped products", cuda::kLeastGroupedBlasRelease},
    Path{TURNOUT_PATH_GROUPED_MXFP8, "grouped MXFP8 products", cuda::kLeastGroupedBlasRelease},
    Path{TURNOUT_PATH_BATCHED_MXFP8, "batched MXFP8 products", cuda::kLeastMxfp8BlasRelease}};

void judge(int device, void* stream, uint32_t offered, Verdict& verdict) {
  const cuda::RelaxedCapture relaxed;
  uint32_t passed = 0;
  std::string warning;
  std::string failed;  // the paths since the last reason
  std::string reason;
  const auto give_reason = [&] {
    if (!failed.empty()) warning += " For " + failed + ": " + reason + ".";
    failed.clear();
  };
  for (const Path& path : kPaths) {
    if ((offered & path.flag) == 0) continue;
    try {
      cuda::lt::require_release(path.least_release);
      hold_trial(path.flag, {kDLCUDA, device}, stream, cuda::blas_multiply_groups);
      passed |= path.flag;
    } catch (const cuda::OutOfMemory&) {
      // Python asks before every call, and a failed allocation is slow.
      verdict.next_attempt = std::chrono::steady_clock::now() + std::chrono::seconds(1);
      verdict.lacked_memory = true;
      return;
    } catch (const Error& error) {
      if (reason != error.what()) give_reason();
      reason = error.what();
      failed.append(failed.empty() ? "" : " and ").append(path.products);
    }
  }
  give_reason();
  verdict.passed = passed;
  if (!warning.empty())
    verdict.warning =
        "turnout cannot use cuBLASLt on this GPU, and its own kernels are slower there." + warning;
  verdict.is_given = true;
}

void verify(int device, void* stream, uint32_t offered, Verdict& verdict) {
  int64_t length = 0;
  const DLTensor nothing{nullptr, {kDLCUDA, device}, 1, {kDLUInt, 8, 1}, &length};
  Call on_device(nullptr);
  on_device.input(&nothing, "device");
  if (!on_device.ready() || gpu::is_capturing(stream)) return;
  const std::scoped_lock lock(verdict.mutex);
  if (!verdict.is_given && std::chrono::steady_clock::now() >= verdict.next_attempt)
    judge(device, stream, offered, verdict);
}
#else
void verify(int /*device*/, void* /*stream*/, uint32_t /*offered*/, Verdict& /*verdict*/) {}
#endif

}  // namespace

int assumed_capability(int compute_capability) {
  const bool pretends =
      settings().cublaslt == CublasLtUse::kAlways && compute_capability >= cuda::kOldestCapability;
  return pretends ? kOldestCapability : compute_capability;
}

uint32_t offered_paths(int compute_capability) {
  const int capability = assumed_capability(compute_capability);
  if (capability < kOldestCapability || capability > kNewestCapability) return 0;
  return TURNOUT_PATH_GROUPED | TURNOUT_PATH_GROUPED_MXFP8 |
         (capability / 10 == 10 ? TURNOUT_PATH_BATCHED_MXFP8 : 0);
}

uint32_t possible_paths() {
  static const uint32_t possible = [] {
    uint32_t paths = 0;
    for (const cuda::DeviceInfo& device : devices()) paths |= offered_paths(device.compute_capability);
    return settings().cublaslt == CublasLtUse::kNever ? 0 : paths;
  }();
  return possible;
}

uint32_t passed_paths(int device) {
  const Verdict& verdict = verdict_of(device);
  return verdict.is_given ? verdict.passed : 0;
}

}  // namespace turnout::gemm::cublaslt

turnout_status turnout_verify_gpu(int32_t device, void* stream, turnout_verdict* verdict) {
  using namespace turnout;
  using namespace turnout::gemm::cublaslt;
  return guarded("turnout_verify_gpu", [&] {
    require(verdict != nullptr, "verdict must not be NULL");
    require(verdict->struct_size >= sizeof(turnout_verdict),
            "verdict->struct_size must be the sizeof its struct (", sizeof(turnout_verdict),
            " in this release), got ", verdict->struct_size);
    if constexpr (!kWithCuda) fail(TURNOUT_UNSUPPORTED, "turnout was built without a CUDA toolkit");
    if constexpr (kWithCuda) {
      if (devices().empty()) cuda::current_device();  // says why
    }
    require(device >= 0 && device < std::ssize(devices()), "device must be one of the ", devices().size(),
            " GPUs present, got ", device);
    const uint32_t offered = offered_paths(devices()[device].compute_capability);
    Verdict& known = verdict_of(device);
    if ((offered & possible_paths()) != 0 && !known.is_given) verify(device, stream, offered, known);
    *verdict = {verdict->struct_size, offered, 0, known.lacked_memory ? kPutOff : nullptr};
    if (!known.is_given) return;
    verdict->passed = known.passed;
    verdict->warning = known.warning.empty() ? nullptr : known.warning.c_str();
  });
}
