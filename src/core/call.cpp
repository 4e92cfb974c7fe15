#include "core/call.h"

#include <algorithm>
#include <cstring>

#include "core/sanitizer.h"
#include "core/settings.h"

namespace turnout {
namespace {

constexpr size_t kScratchAlignment = 256;
constexpr size_t kMaxScratchBytes = size_t{1} << 56;
constexpr size_t kMaxStructBytes = 4096;

std::string describe(DLDevice device) {
  return device.device_type == kDLCPU ? "cpu" : "cuda:" + std::to_string(device.device_id);
}

}  // namespace

void read_versioned(const void* from, void* to, size_t known_bytes, const char* name) {
  require(from != nullptr, name, " must not be NULL");
  const size_t given = *static_cast<const size_t*>(from);
  require(given > sizeof(size_t) && given <= kMaxStructBytes && given % sizeof(size_t) == 0, name,
          "->struct_size must be the sizeof its struct (", known_bytes, " in this release), got ", given);
  const auto* bytes = static_cast<const char*>(from);
  const size_t shared = std::min(given, known_bytes);
  if (std::any_of(bytes + shared, bytes + given, [](char byte) { return byte != 0; })) {
    fail(TURNOUT_UNSUPPORTED, name, " sets a field that release ", turnout_version(), " does not have");
  }
  std::memcpy(to, from, shared);
}

Call::Call(const turnout_context* context) {
  if (context != nullptr) read_versioned(context, &context_, sizeof(context_), "context");
  queue_.stream = context_.stream;
}

Call::~Call() {
  if (context_.workspace != nullptr && !queue_.on_gpu)
    allow_access(context_.workspace, context_.workspace_bytes);
  if constexpr (kWithCuda) {
    if (previous_gpu_) gpu::restore_device(*previous_gpu_);
  }
}

Tensor Call::input(const DLTensor* tensor, const char* name) {
  require(tensor != nullptr, name, " is required, got none");
  // Read as an integer: a caller's value need not be one of the enum's.
  const auto kind = bit_cast<int32_t>(tensor->device.device_type);
  require(kind == kDLCPU || kind == kDLCUDA, name,
          " must be on the CPU or a CUDA device, got DLPack device type ", kind);
  const DLDevice device{tensor->device.device_type, kind == kDLCPU ? 0 : tensor->device.device_id};
  if (device_owner_ == nullptr) {
    device_ = device;
    device_owner_ = name;
    queue_.on_gpu = kind == kDLCUDA;
  } else if (device.device_type != device_.device_type || device.device_id != device_.device_id) {
    fail(TURNOUT_INVALID_VALUE, name, " must be on the device of ", device_owner_, ", ", describe(device_),
         ", got ", describe(device));
  }
  const Tensor result(*tensor, name);
  if (result.numel() == 0 || result.data() != nullptr) return result;
  require(is_query(), name, " has shape ", result, " and must have data, got NULL");
  // A query may leave out the data, but to a Matrix or a DeviceScalar a null pointer means "absent".
  alignas(kScratchAlignment) static char never_read = 0;
  DLTensor described = *tensor;
  described.data = &never_read;
  return {described, name};
}

Tensor Call::output(const DLTensor* tensor, const char* name) {
  return input(tensor, name).expect_no_self_overlap();
}

Tensor Call::optional_input(const DLTensor* tensor, const char* name) {
  return tensor != nullptr ? input(tensor, name) : Tensor();
}

Tensor Call::optional_output(const DLTensor* tensor, const char* name) {
  return tensor != nullptr ? output(tensor, name) : Tensor();
}

DeviceScalar Call::scalar(int64_t host, const DLTensor* device, const char* name) {
  const Tensor tensor = optional_input(device, name).expect_index();
  require(!tensor || tensor.numel() == 1, name, " must have one element, got shape ", tensor);
  return {host, tensor.data(), tensor.dtype() == DType::kInt64};
}

void* Call::take_scratch(int64_t count, size_t element_bytes) {
  require(count >= 0 && static_cast<size_t>(count) < (kMaxScratchBytes - scratch_bytes_) / element_bytes,
          "the workspace must stay below 2^56 bytes, got a further ", count, " elements");
  const auto base = std::max<uintptr_t>(reinterpret_cast<uintptr_t>(context_.workspace), 1);
  const uintptr_t address = round_up<uintptr_t>(base, kScratchAlignment) + scratch_bytes_;
  scratch_bytes_ += round_up(count * element_bytes, kScratchAlignment);
  auto* piece = reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr): a query has no memory
  if (context_.workspace != nullptr && !queue_.on_gpu &&
      scratch_bytes_ + kScratchAlignment <= context_.workspace_bytes) {
    const size_t bytes = count * element_bytes;
    forbid_access(piece + bytes, round_up(bytes, kScratchAlignment) - bytes);
  }
  return piece;
}

size_t Call::spare_bytes() const {
  const size_t used = scratch_bytes_ + kScratchAlignment;
  return context_.workspace != nullptr ? std::max(context_.workspace_bytes, used) - used : 0;
}

bool Call::ready(size_t wished_bytes) {
  const auto at_any_alignment = [](size_t bytes) { return bytes == 0 ? 0 : bytes + kScratchAlignment; };
  if (is_query()) {
    *context_.query_workspace_bytes = at_any_alignment(scratch_bytes_ + wished_bytes);
    return false;
  }
  const size_t needed = at_any_alignment(scratch_bytes_);
  const size_t given = context_.workspace != nullptr ? context_.workspace_bytes : 0;
  require(given >= needed, "workspace must hold ", needed, " bytes, got ", given);
  if (!queue_.on_gpu) return true;
  if constexpr (kWithCuda) {
    previous_gpu_ = gpu::switch_device(device_.device_id);
    return true;
  }
  fail(TURNOUT_UNSUPPORTED, device_owner_, " is on ", describe(device_),
       ", but turnout was built without a CUDA toolkit");
}

bool Call::checks_values() const {
  bool checks = true;
  queue_.run([] {}, [&] { checks = settings().check_values && !gpu::is_capturing(queue_.stream); });
  return checks;
}

std::vector<int64_t> Call::read_indices(const Matrix& values) const {
  std::vector<int64_t> result;
  if (values.rows == 0 || values.cols == 0) return result;
  Matrix host = values;
  std::vector<int64_t> copy;
  queue_.run([] {},
             [&] {
               copy.resize((values.rows - 1) * values.row_stride + (values.cols - 1) * values.col_stride + 1);
               gpu::copy_to_host(copy.data(), values.data, copy.size() * size_of(values.dtype),
                                 queue_.stream);
               host.data = copy.data();
             });
  result.reserve(values.rows * values.cols);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < values.cols; ++col) {
      result.push_back(size_of(host.dtype) == 1 ? *host.at<uint8_t>(row, col) : host.load_index(row, col));
    }
  }
  return result;
}

int64_t Call::read_scalar(const DeviceScalar& scalar) const {
  if (scalar.device == nullptr) return scalar.load();
  const DType dtype = scalar.is_int64 ? DType::kInt64 : DType::kInt32;
  const int64_t stored = read_indices(Matrix::packed(const_cast<void*>(scalar.device), dtype, 1, 1)).front();
  return DeviceScalar{scalar.host, &stored, true}.load();
}

}  // namespace turnout
