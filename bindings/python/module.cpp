// turnout._C: each operation of the C API as a callable that takes its struct's fields as keywords.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <set>
#include <stdexcept>
#include <string>

#include "python/arguments.h"
#include "turnout/cards.h"
#include "xla/handlers.h"

namespace turnout::bindings {
namespace {

void raise_unless_ok(turnout_status status) {
  if (status == TURNOUT_OK) return;
  PyObject* type = PyExc_RuntimeError;
  if (status == TURNOUT_INVALID_VALUE) type = PyExc_ValueError;
  if (status == TURNOUT_INVALID_TYPE) type = PyExc_TypeError;
  if (status == TURNOUT_OUT_OF_MEMORY) type = PyExc_MemoryError;
  PyErr_SetString(type, turnout_last_error());
  nb::raise_python_error();
}

size_t query_workspace(const Operation& operation, const Arguments& arguments) {
  size_t bytes = 0;
  const turnout_context query{sizeof(turnout_context), nullptr, nullptr, 0, &bytes};
  raise_unless_ok(operation.function(arguments.c_struct(), &query));
  return bytes;
}

struct ReturnToFramework {
  void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
};
using Workspace = std::unique_ptr<DLManagedTensorVersioned, ReturnToFramework>;

// From the framework's allocator, which reuses it in stream order like any other temporary.
Workspace allocate_workspace(const Arguments& arguments, size_t bytes) {
  auto length = static_cast<int64_t>(bytes);
  DLTensor prototype{nullptr, arguments.device(), 1, {kDLUInt, 8, 1}, &length, nullptr, 0};
  DLManagedTensorVersioned* tensor = nullptr;
  std::string failure;
  const auto record = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (arguments.framework()->managed_tensor_allocator(&prototype, &tensor, &failure, record) != 0) {
    throw std::runtime_error(failure);
  }
  return Workspace(tensor);
}

// Each is given once, though several GPUs may have it.
void warn_of(const turnout_verdict& verdict) {
  static std::set<std::string, std::less<>> given;
  if (verdict.warning == nullptr || given.contains(verdict.warning)) return;
  given.emplace(verdict.warning);
  if (PyErr_WarnEx(PyExc_RuntimeWarning, verdict.warning, 1) != 0) nb::raise_python_error();
}

nb::tuple verify_gpu(int32_t device, uintptr_t stream) {
  turnout_verdict verdict{sizeof(turnout_verdict)};
  raise_unless_ok([&] {
    const nb::gil_scoped_release released;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give streams as integers
    return turnout_verify_gpu(device, reinterpret_cast<void*>(stream), &verdict);
  }());
  warn_of(verdict);
  return nb::make_tuple(verdict.offered, verdict.passed, verdict.warning != nullptr ? verdict.warning : "");
}

void call(const Operation& operation, const nb::args& more, const nb::kwargs& keywords) {
  const Arguments arguments(operation, more, keywords);
  turnout_context context{sizeof(turnout_context), nullptr, nullptr, query_workspace(operation, arguments),
                          nullptr};
  if (arguments.framework() == nullptr) throw nb::type_error("a TensorSpec has no data to compute with");
  Workspace workspace;
  if (context.workspace_bytes > 0) {
    workspace = allocate_workspace(arguments, context.workspace_bytes);
    context.workspace = static_cast<char*>(workspace->dl_tensor.data) + workspace->dl_tensor.byte_offset;
  }
  const DLDevice device = arguments.device();
  if (device.device_type == kDLCUDA &&
      arguments.framework()->current_work_stream(kDLCUDA, device.device_id, &context.stream) != 0) {
    nb::raise_python_error();
  }
  turnout_verdict verdict{sizeof(turnout_verdict)};
  raise_unless_ok([&] {
    const nb::gil_scoped_release released;
    // Whatever keeps this from a verdict stops the operation too, which then says so under its own name.
    if (device.device_type == kDLCUDA) turnout_verify_gpu(device.device_id, context.stream, &verdict);
    return operation.function(arguments.c_struct(), &context);
  }());
  warn_of(verdict);
}

}  // namespace
}  // namespace turnout::bindings

NB_MODULE(_C, module) {
  using namespace turnout::bindings;

  nb::class_<TensorSpec>(module, "TensorSpec")
      .def("__init__",
           [](TensorSpec* self, std::vector<int64_t> shape, uint8_t code, uint8_t bits, bool gpu) {
             new (self) TensorSpec{std::move(shape), {code, bits, 1}, gpu ? kDLCUDA : kDLCPU};
           });

  nb::class_<Operation>(module, "Operation")
      .def("__call__", &call)
      .def("workspace_bytes",
           [](const Operation& operation, const nb::args& more, const nb::kwargs& keywords) {
             return query_workspace(operation, Arguments(operation, more, keywords));
           });
  for (const Operation& operation : operations()) {
    module.attr(operation.name.data()) = nb::cast(operation, nb::rv_policy::copy);
  }

  module.def("xla_handler",
             [](bool gpu) { return nb::capsule(gpu ? xla_cuda_handler() : xla_cpu_handler()); });
  module.def("version", &turnout_version);
  module.def("info", &turnout_info);
  module.def("verify_gpu", &verify_gpu);
  module.def("set_sm_limit", [](int32_t limit) { raise_unless_ok(turnout_set_sm_limit(limit)); });
  module.def("set_num_threads", [](int32_t threads) { raise_unless_ok(turnout_set_num_threads(threads)); });
  module.def("force_portable", [](bool on) { raise_unless_ok(turnout_force_portable(on ? 1 : 0)); });
}
