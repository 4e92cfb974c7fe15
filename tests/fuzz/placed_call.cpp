#include "placed_call.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace turnout::fuzz {
namespace {

using bindings::Field;
using bindings::FieldKind;

constexpr int64_t kMaxLength = 1 << 16;
constexpr double kMaxElements = 1 << 18;
constexpr size_t kMaxStructBytes = 4096;

int64_t element_bytes(DLDataType dtype) { return std::max(dtype.bits / 8, 1); }

// The struct as a caller of another release would pass it.
Bytes with_size(Bytes fields, std::optional<size_t> claimed, bool unknown_fields_set) {
  const size_t size = claimed.value_or(fields.size());
  fields.resize(std::clamp(size, sizeof(size_t), kMaxStructBytes), unknown_fields_set ? 1 : 0);
  std::memcpy(fields.data(), &size, sizeof(size));
  return {fields.begin(), fields.end()};
}

// The bindings' wrappers around quantized descriptors set struct_size themselves, and read a whole struct.
bool passes_struct_size_on(const bindings::Operation& operation) {
  return std::ranges::none_of(operation.fields,
                              [](const Field& field) { return field.name.ends_with("_row_data"); });
}

std::ostream& operator<<(std::ostream& stream, const Integers& values) {
  stream << "[";
  for (size_t i = 0; i < std::min<size_t>(values.size(), 24); ++i) stream << (i > 0 ? ", " : "") << values[i];
  return stream << "]";
}

}  // namespace

PlacedTensor::PlacedTensor(const TensorDraft& draft, Random& random) : draft_(draft), steps_(draft.strides) {
  const Integers& shape = draft_.shape;
  double elements = 1;
  double span = 1;
  steps_.resize(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (draft.strides.empty()) steps_[axis] = static_cast<int64_t>(std::min(elements, kMaxElements));
    // A length or stride that is negative is refused, and takes no memory.
    const auto length = static_cast<double>(std::max<int64_t>(shape[axis], 0));
    steps_[axis] = length > 1 ? std::max<int64_t>(steps_[axis], 0) : 0;
    span += (length - 1) * static_cast<double>(steps_[axis]);
    elements *= length;
    is_runnable_ = is_runnable_ && shape[axis] <= kMaxLength;
  }
  if (elements == 0) span = 0;
  is_runnable_ = is_runnable_ && std::max(elements, span) <= kMaxElements && draft.device != kDLCUDA;
  if (is_runnable_ && !draft.null_data && span > 0) {
    memory_ = Bytes(draft.byte_offset + static_cast<size_t>(span) * element_bytes(draft.dtype));
    fill(random);
    before_ = memory_;
  } else if (is_runnable_ && random.one_in(2) && !draft.null_data) {
    // An empty tensor has no address, or one where nothing may be read.
    memory_ = before_ = Bytes(sizeof(int64_t));
    draft_.byte_offset = memory_.size();
  }
  view_ = {.data = memory_.data(),
           .ndim = draft.claimed_rank.value_or(static_cast<int32_t>(shape.size())),
           .dtype = draft.dtype,
           .shape = draft.null_shape ? nullptr : draft_.shape.data(),
           .strides = draft.strides.empty() ? nullptr : draft_.strides.data(),
           .byte_offset = draft_.byte_offset};
  std::memcpy(&view_.device.device_type, &draft.device, sizeof(draft.device));
}

Integers PlacedTensor::element_starts() const {
  if (std::ranges::any_of(draft_.shape, [](int64_t length) { return length <= 0; })) return {};
  const int64_t bytes = element_bytes(draft_.dtype);
  Integers starts{static_cast<int64_t>(draft_.byte_offset)};
  for (size_t axis = steps_.size(); axis-- > 0;) {
    const size_t inner = starts.size();
    starts.resize(inner * draft_.shape[axis]);
    int64_t* data = starts.data();
    for (size_t i = inner, end = starts.size(); i < end; ++i)
      data[i] = data[i - inner] + steps_[axis] * bytes;
  }
  return starts;
}

void PlacedTensor::fill(Random& random) {
  // Bytes with this pattern make moderate numbers in every float type, and in scales.
  const bool moderate = !draft_.random_bits;
  const size_t period = std::min<size_t>(memory_.size(), 136);
  for (size_t i = 0; i < period; ++i) memory_[i] = moderate ? 0x3A + random.below(7) : random.bits();
  for (size_t done = period; done < memory_.size(); done *= 2) {
    std::memcpy(&memory_[done], memory_.data(), std::min(done, memory_.size() - done));
  }
  if (!moderate || draft_.values.empty()) return;
  size_t index = 0;
  for (const int64_t start : element_starts()) {
    std::memcpy(&memory_[start], &draft_.values[index++ % draft_.values.size()], element_bytes(draft_.dtype));
  }
}

bool PlacedTensor::changed_only_where_allowed() const {
  if (draft_.role == Role::kBuffer || is_unchanged()) return true;
  if (draft_.role == Role::kInput) return false;
  if (draft_.strides.empty()) return std::memcmp(memory_.data(), before_.data(), draft_.byte_offset) == 0;
  Bytes restored = memory_;
  for (const int64_t start : element_starts()) {
    std::memcpy(&restored[start], &before_[start], element_bytes(draft_.dtype));
  }
  return restored == before_;
}

PlacedCall::PlacedCall(const Draft& draft, Random& random)
    : draft_(draft), args_(draft.operation->args_bytes) {
  size_t used = 0;
  for (const Field& field : draft.operation->fields) {
    const std::string name(field.name);
    const auto store = [&](auto value, size_t after = 0) {
      std::memcpy(&args_[field.offset + after], static_cast<const void*>(&value), sizeof(value));
    };
    if (draft.tensors.contains(name)) {
      store(tensors_.try_emplace(name, draft.tensors.at(name), random).first->second.view());
    } else if (draft.floats.contains(name)) {
      store(draft.floats.at(name));
    } else if (draft.lists.contains(name)) {
      const Integers& list = draft_.lists.at(name);
      store(list.data());
      const int64_t claimed = draft.claimed_list_length.value_or(std::ssize(list));
      store(list.empty() ? claimed : std::min(claimed, std::ssize(list)), sizeof(void*));
    } else if (draft.integers.contains(name)) {
      const int64_t value = draft.integers.at(name);
      field.kind == FieldKind::kInt64 ? store(value) : store(static_cast<int32_t>(value));
    } else {
      continue;
    }
    ++used;
  }
  if (used != draft.tensors.size() + draft.floats.size() + draft.lists.size() + draft.integers.size()) {
    throw std::logic_error("a field is not the operation's: " + describe(draft));
  }
  args_ = with_size(args_, passes_struct_size_on(*draft.operation) ? draft.args_size : std::nullopt,
                    draft.unknown_fields_set);
}

turnout_status PlacedCall::call(const turnout_context* context) const {
  return draft_.operation->function(args_.data(), context);
}

turnout_status PlacedCall::query(size_t& workspace_bytes) const {
  const turnout_context context{.struct_size = sizeof(context), .query_workspace_bytes = &workspace_bytes};
  return call(&context);
}

turnout_status PlacedCall::run(size_t workspace_bytes) const {
  if (draft_.null_context) return call(nullptr);
  workspace_bytes -= std::min(workspace_bytes, draft_.workspace_shortfall);
  Bytes workspace(draft_.workspace_offset + workspace_bytes);
  if (!workspace.empty()) std::memset(workspace.data(), 0xFF, workspace.size());
  const turnout_context context{
      .workspace = draft_.null_workspace ? nullptr : workspace.data() + draft_.workspace_offset,
      .workspace_bytes = workspace_bytes};
  const auto* first = reinterpret_cast<const uint8_t*>(&context);
  const Bytes sized =
      with_size({first, first + sizeof(context)}, draft_.context_size, draft_.unknown_fields_set);
  return call(reinterpret_cast<const turnout_context*>(sized.data()));
}

std::string describe(const Draft& draft) {
  std::ostringstream text;
  text << "turnout_" << draft.operation->name << "\n";
  for (const auto& [name, tensor] : draft.tensors) {
    text << "  " << name << ": type " << int{tensor.dtype.code} << "/" << int{tensor.dtype.bits} << ", shape "
         << tensor.shape;
    if (!tensor.strides.empty()) text << ", strides " << tensor.strides;
    if (!tensor.values.empty()) text << ", values " << tensor.values;
    if (tensor.byte_offset != 0) text << ", byte_offset " << tensor.byte_offset;
    if (tensor.device != kDLCPU) text << ", device " << tensor.device;
    if (tensor.claimed_rank) text << ", ndim " << *tensor.claimed_rank;
    text << (tensor.random_bits ? ", random bits" : "") << (tensor.null_data ? ", no data" : "")
         << (tensor.null_shape ? ", no shape" : "") << "\n";
  }
  for (const auto& [name, value] : draft.integers) text << "  " << name << " = " << value << "\n";
  for (const auto& [name, value] : draft.floats) text << "  " << name << " = " << value << "\n";
  for (const auto& [name, values] : draft.lists) text << "  " << name << " = " << values << "\n";
  if (draft.claimed_list_length) text << "  the list's length = " << *draft.claimed_list_length << "\n";
  if (draft.args_size) text << "  struct_size = " << *draft.args_size << "\n";
  if (draft.context_size) text << "  the context's struct_size = " << *draft.context_size << "\n";
  return text.str();
}

}  // namespace turnout::fuzz
