// A call of the C API as plain data, which may break any rule.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "operations.h"

namespace turnout::fuzz {

using Integers = std::vector<int64_t>;

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};
inline constexpr DLDataType kUInt8{kDLUInt, 8, 1};

// The same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int64_t below(int64_t end) { return static_cast<int64_t>(bits() % end); }
  bool one_in(int64_t count) { return below(count) == 0; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  std::mt19937_64 engine_;
};

enum class Role : uint8_t {
  kInput,
  kOutput,
  kBuffer,  // an output that may also be written between its elements
};

struct TensorDraft {
  DLDataType dtype = kFloat32;
  Integers shape;
  Role role = Role::kInput;
  Integers values;           // repeated over the elements of an integer tensor
  Integers strides;          // none for row-major
  bool random_bits = false;  // instead of `values`, or of small numbers
  int32_t device = kDLCPU;
  uint64_t byte_offset = 0;
  std::optional<int32_t> claimed_rank;  // one that no tensor may have
  bool null_data = false;
  bool null_shape = false;
};

// Fields that are not named are zero.
struct Draft {
  const bindings::Operation* operation;
  std::map<std::string, TensorDraft> tensors;
  std::map<std::string, int64_t> integers;  // and enums
  std::map<std::string, float> floats;
  std::map<std::string, Integers> lists;
  std::optional<int64_t> claimed_list_length;  // not positive, or beside no list
  std::optional<size_t> args_size;
  std::optional<size_t> context_size;
  bool unknown_fields_set = false;  // in what those sizes add to the structs
  size_t workspace_offset = 0;
  size_t workspace_shortfall = 0;
  bool null_workspace = false;
  bool null_context = false;
};

// A valid call of the operation, with random sizes and options.
Draft valid_call(const bindings::Operation& operation, Random& random);

// Changes one thing, which may or may not leave the call valid.
void mutate(Draft& draft, Random& random);

}  // namespace turnout::fuzz
