// Python keyword arguments as an operation's C struct.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <string>
#include <vector>

#include "operations.h"

namespace turnout::bindings {

namespace nb = nanobind;

// A tensor known by shape and type alone, for asking a workspace size while a framework traces.
struct TensorSpec {
  std::vector<int64_t> shape;
  DLDataType dtype;
  DLDeviceType device;
};

class Arguments {
 public:
  // `more` are dictionaries of further keywords. None leaves a field at zero. All must outlive this object.
  Arguments(const Operation& operation, const nb::args& more, const nb::kwargs& keywords);

  const void* c_struct() const { return bytes_.data(); }
  // The framework that owns the tensors, if any was a real one, and the device of the first.
  const DLPackExchangeAPI* framework() const { return framework_; }
  DLDevice device() const { return tensors_[0].device; }

 private:
  void set_all(const nb::dict& keywords);
  void set(const Field& field, nb::handle value);
  const DLTensor* read_tensor(const Field& field, nb::handle value);
  int64_t read_integer(const Field& field, nb::handle value, int64_t low, int64_t high) const;
  int32_t read_choice(const Field& field, nb::handle value) const;
  std::string complaint(const Field& field, const std::string& rule, nb::handle value) const;

  const Operation& operation_;
  alignas(8) std::array<char, kMaxArgsBytes> bytes_{};
  std::array<DLTensor, kMaxArgsBytes / sizeof(void*)> tensors_;
  size_t tensor_count_ = 0;
  std::vector<std::vector<int64_t>> lists_;
  const DLPackExchangeAPI* framework_ = nullptr;
};

}  // namespace turnout::bindings
