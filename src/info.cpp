// What the library says about itself.
#include <string>

#include "core/parallel.h"
#include "core/settings.h"
#include "cuda/runtime.h"
#include "gemm/choices.h"

using namespace turnout;

const char* turnout_version() { return TURNOUT_VERSION; }

const char* turnout_info() {
  thread_local std::string text;
  const turnout_status status = guarded("turnout_info", [] {
    text = "version: " TURNOUT_VERSION "\ncompiler: " TURNOUT_COMPILER "\n";
    text += "cpu threads: " + std::to_string(num_threads()) + "\nbackends:";
    for (const gemm::Backend& backend : gemm::backends()) {
      if (!text.ends_with(backend.name)) text.append(text.ends_with(':') ? " " : ", ").append(backend.name);
    }
    if constexpr (kWithCuda) {
      text += "\ngpu code: " TURNOUT_GPU_CODE "\n";
      text += cuda::describe_devices([](int capability) {
        for (const gemm::Backend& backend : gemm::backends()) {
          if (backend.attempt == nullptr && backend.runs_on({capability, settings().force_portable}))
            return backend.name;
        }
        return "no";
      });
      for (const cuda::DeviceInfo& device : cuda::visible_devices()) {
        if (device.compute_capability < cuda::kOldestCapability) continue;
        const gemm::Card card = gemm::card_of(device.index, device.compute_capability);
        for (const gemm::Choice& choice : gemm::choices(card)) {
          text.append("gpu ").append(std::to_string(device.index)).append(", ").append(choice.products);
          text.append(": ").append(choice.backend).append(" (").append(choice.testing).append(")\n");
        }
      }
    } else {
      text += " (built without a CUDA toolkit)\n";
    }
  });
  return status == TURNOUT_OK ? text.c_str() : turnout_last_error();
}
