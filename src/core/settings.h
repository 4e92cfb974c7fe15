// Process-wide switches. They choose how work runs, not what it computes.
#pragma once

#include <atomic>
#include <cstdint>

namespace turnout {

// TURNOUT_CUBLASLT. kAlways, for tests, treats every GPU as a B200 and every product as a large one.
enum class CublasLtUse : uint8_t { kWherePays, kNever, kAlways };

struct Settings {
  std::atomic<int> sm_limit{0};
  std::atomic<int> num_threads{0};
  std::atomic<bool> force_portable{false};
  bool check_values = false;
  int64_t dequantized_bytes = 0;  // the most scratch for dequantized weights, unless one group's need more
  CublasLtUse cublaslt = CublasLtUse::kWherePays;
};

Settings& settings();

}  // namespace turnout
