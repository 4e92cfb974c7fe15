// Which backend takes a product. This is plain host code, so it is tested for every card without one.
#pragma once

#include <cstdint>
#include <span>

#include "core/stage.h"
#include "gemm/problem.h"

namespace turnout::gemm {

struct Card {
  int compute_capability = 0;  // 90 for 9.0, and 0 for the CPU
  bool portable = false;       // it is to run what the oldest card does
  uint32_t paths = 0;          // the turnout_path flags that have passed their trial on it
};

struct Backend {
  const char* name;
  int oldest;  // the compute capabilities that it runs on
  int newest;
  // Whether it would beat the rows below it and the fallback. It is asked before `takes`.
  bool (*pays)(const Problem& product, const Card& card);
  bool (*takes)(const Problem& product);
  void (*run)(void* stream, const Problem& product, void* workspace);
  // In bytes, if it needs any. That follows from shapes, types and options, and is asked of every product.
  int64_t (*workspace)(const Problem& product) = nullptr;
  // In place of `run`, for a backend that may find only then that it cannot, and whose scratch is optional.
  bool (*attempt)(const Stage& stage, const Problem& product) = nullptr;

  bool runs_on(const Card& card) const;
};

// Those of this build, the preferred ones first.
std::span<const Backend> backends();

// A GPU of this machine, as the settings and its trial leave it.
Card card_of(int device, int compute_capability);

// None if no backend takes the product whole.
const Backend* select(const Problem& product, const Card& card);

// On the selected backend, or else through the fallback.
void run(Stage stage, const Problem& product);

// For a product with a gathered operand: whether it is to stay so, rather than be given a sorted copy.
bool gathers_in_loader(const Queue& queue, const Problem& product);

// The same for gathered FP8 codes, which only some cards take. Give either answer the same scratch.
bool gathers_codes(const Stage& stage, const Problem& product);

// Whether a sorted copy of `a` that has its scratch can be left out after all. It can where only the portable
// kernels run, which gather rows as fast as they load them in order.
bool gathers_freely(const Stage& stage, const Problem& product);

// Whether "fp8_block" is to leave FP8 weights packed, and set Problem::rounds_rows.
bool rounds_rows_in_loader(const Queue& queue, const GroupTable& groups);

// The most scratch for the fallback to dequantize weights into, unless one group's need more.
int64_t dequantized_bytes(const Queue& queue, const Problem& product);

// A shard needs scratch for all the slots that might be its own, though few are. This is the number of equal
// parts in which it takes the tokens, with `row_bytes` of scratch for each slot.
int64_t parts_of_batch(const GroupTable& groups, int64_t row_bytes);

// Up to this many rows, a batched product leaves its right operand packed.
inline constexpr int kMostPackedBatchRows = 128;

}  // namespace turnout::gemm
