// Which of the paths of turnout/cards.h each GPU has earned.
#pragma once

#include <cstdint>

namespace turnout::gemm::cublaslt {

// The card that selection takes a GPU for: itself, unless a test has it stand in for a B200.
int assumed_capability(int compute_capability);

uint32_t offered_paths(int compute_capability);

// Those that some GPU of this machine may come to take. The answer never changes.
uint32_t possible_paths();

// None until turnout_verify_gpu has held the trial.
uint32_t passed_paths(int device);

}  // namespace turnout::gemm::cublaslt
