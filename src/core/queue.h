// Where checked work runs: the CPU, or a stream of the current GPU.
#pragma once

#include <cstddef>
#include <optional>

#include "core/portability.h"

namespace turnout {

inline constexpr bool kWithCuda = TURNOUT_WITH_CUDA != 0;

// What a call needs of a GPU. A build with CUDA defines these.
namespace gpu {
// Makes a device current. Returns the one to restore, if it was another.
std::optional<int> switch_device(int index);
void restore_device(int index) noexcept;
bool is_capturing(void* stream);
void copy_to_host(void* host, const void* device, size_t bytes, void* stream);
}  // namespace gpu

struct Queue {
  bool on_gpu = false;
  void* stream = nullptr;

  // A build without CUDA never instantiates the call of `gpu`, so what it names need not be linked.
  template <typename Cpu, typename Gpu>
  void run(Cpu&& cpu, [[maybe_unused]] Gpu&& gpu) const {
    if constexpr (kWithCuda) {
      if (on_gpu) return gpu();
    }
    cpu();
  }
};

}  // namespace turnout
