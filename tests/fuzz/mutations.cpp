// The ways in which a call is changed. They know an operation only by its table of fields.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "draft.h"

namespace turnout::fuzz {
namespace {

using bindings::Field;
using bindings::FieldKind;

int64_t extreme(Random& random) {
  return random.pick<int64_t>({-1, -2, 4097, 8193, 1 << 30, (1 << 30) + 1, INT32_MAX, INT32_MIN,
                               int64_t{1} << 31, int64_t{1} << 32, (int64_t{1} << 32) + 1, int64_t{1} << 47,
                               int64_t{1} << 62, INT64_MAX, INT64_MIN});
}

int64_t changed(int64_t value, Random& random) {
  if (random.one_in(4) || value < -INT32_MAX || value > INT32_MAX) return extreme(random);
  return random.pick<int64_t>({0, 1, value - 1, value + 1, 2 * value, value / 2, random.below(40), 129});
}

// In any order of the axes, and with or without gaps.
Integers scattered_strides(const Integers& shape, Random& random) {
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    axes.insert(axes.begin() + (random.one_in(2) ? 0 : random.below(std::ssize(axes) + 1)), axis);
  }
  Integers strides(shape.size());
  int64_t stride = random.one_in(4) ? 2 : 1;
  for (const size_t axis : axes) {
    strides[axis] = stride;
    stride = std::min<int64_t>(stride, INT32_MAX) * std::clamp<int64_t>(shape[axis], 1, INT32_MAX) +
             random.pick({0, 0, 1, 3});
  }
  return strides;
}

DLDataType any_dtype(Random& random) {
  if (random.one_in(8))
    return random.pick<DLDataType>({{kDLFloat, 32, 2}, {kDLInt, 4, 1}, {200, 8, 1}, {0, 0, 0}});
  return random.pick<DLDataType>({kFloat32,
                                  kFloat16,
                                  kBFloat16,
                                  kInt32,
                                  kInt64,
                                  kUInt8,
                                  {kDLFloat, 64, 1},
                                  {kDLInt, 8, 1},
                                  {kDLInt, 16, 1},
                                  {kDLUInt, 32, 1},
                                  {kDLUInt, 64, 1},
                                  {kDLBool, 8, 1},
                                  {kDLFloat8_e4m3fn, 8, 1},
                                  {kDLFloat8_e5m2, 8, 1},
                                  {kDLFloat8_e8m0fnu, 8, 1}});
}

void change_one(Integers& values, Random& random) {
  if (values.empty()) return;
  int64_t& value = values[random.below(std::ssize(values))];
  value = changed(value, random);
}

void change_rank(TensorDraft& tensor, Random& random) {
  Integers& shape = tensor.shape;
  tensor.strides.clear();
  if (shape.empty() || random.one_in(2)) {
    shape.insert(shape.begin() + random.below(std::ssize(shape) + 1), random.pick({1, 1, 2, 0}));
  } else {
    shape.erase(shape.begin() + random.below(std::ssize(shape)));
  }
}

void break_descriptor(TensorDraft& tensor, Random& random) {
  switch (random.below(4)) {
    case 0: tensor.claimed_rank = random.pick({-1, 9, INT32_MAX, INT32_MIN}); break;
    case 1: tensor.null_data = true; break;
    case 2: tensor.null_shape = true; break;
    default: tensor.device = random.pick<int32_t>({kDLCUDA, kDLOpenCL, 0, -1, 1000});
  }
}

void change_tensor(TensorDraft& tensor, Random& random) {
  switch (random.below(10)) {
    case 0:
    case 1: return change_one(tensor.shape, random);
    case 2: tensor.strides = scattered_strides(tensor.shape, random); break;
    case 3:
      tensor.strides = scattered_strides(tensor.shape, random);
      return change_one(tensor.strides, random);
    case 4: tensor.dtype = any_dtype(random); break;
    case 5: return change_rank(tensor, random);
    case 6: tensor.byte_offset = random.pick({1, 2, 4, 8, 24}); break;
    case 7: tensor.random_bits = true; break;
    case 8: return change_one(tensor.values, random);
    default: return break_descriptor(tensor, random);
  }
}

TensorDraft* any_tensor(Draft& draft, Random& random) {
  if (draft.tensors.empty()) return nullptr;
  return &std::next(draft.tensors.begin(), random.below(std::ssize(draft.tensors)))->second;
}

void change_field(Draft& draft, Random& random) {
  const std::vector<Field>& fields = draft.operation->fields;
  const Field& field = fields[random.below(std::ssize(fields))];
  const std::string name(field.name);
  switch (field.kind) {
    case FieldKind::kTensor:
      if (draft.tensors.erase(name) == 0) {
        const TensorDraft* model = any_tensor(draft, random);
        TensorDraft added = model != nullptr ? *model : TensorDraft{};
        added.role = Role::kBuffer;
        draft.tensors[name] = added;
      }
      break;
    case FieldKind::kFloat:
      draft.floats[name] = random.pick({0.0F, -0.0F, 1.0F, -2.5F, 1e-40F, 3e38F, INFINITY, -INFINITY, NAN});
      break;
    case FieldKind::kChoice:
      draft.integers[name] = random.one_in(4) ? extreme(random) : random.below(std::ssize(field.choices) + 1);
      break;
    case FieldKind::kInt64List:
      if (random.one_in(2)) return change_one(draft.lists[name], random);
      if (random.one_in(2)) return draft.lists[name].push_back(random.below(3));
      draft.claimed_list_length = draft.lists[name].empty() ? extreme(random) : -random.below(2);
      break;
    default: draft.integers[name] = changed(draft.integers[name], random);
  }
}

// Changing a length wherever it appears gets past the checks that compare one argument with another.
void change_length_everywhere(Draft& draft, Random& random) {
  const TensorDraft* model = any_tensor(draft, random);
  if (model == nullptr || model->shape.empty()) return;
  const int64_t old_length = model->shape[random.below(std::ssize(model->shape))];
  const int64_t length = changed(old_length, random);
  for (auto& [name, tensor] : draft.tensors) std::ranges::replace(tensor.shape, old_length, length);
  for (auto& [name, value] : draft.integers) value = value == old_length && value > 1 ? length : value;
}

void change_all_tensors(Draft& draft, Random& random) {
  const int64_t change = random.below(4);
  const TensorDraft* model = any_tensor(draft, random);
  const uint8_t old_code = model != nullptr ? model->dtype.code : 0;
  const DLDataType dtype = any_dtype(random);
  for (auto& [name, tensor] : draft.tensors) {
    if (change == 0) tensor.device = kDLCUDA;
    if (change == 1 && tensor.dtype.code == old_code) tensor.dtype = dtype;
    if (change > 1 && (change == 2 || tensor.role == Role::kInput))
      tensor.strides = scattered_strides(tensor.shape, random);
  }
}

void change_context(Draft& draft, Random& random) {
  const auto size_near = [&](size_t size) {
    draft.unknown_fields_set = random.one_in(2);
    return random.pick<size_t>(
        {0, 8, size - 8, size - 1, size + 8, size + 64, random.bits() % size / 8 * 8, SIZE_MAX});
  };
  switch (random.below(6)) {
    case 0:
    case 1: draft.args_size = size_near(draft.operation->args_bytes); break;
    case 2: draft.context_size = size_near(sizeof(turnout_context)); break;
    case 3: draft.workspace_shortfall = random.pick<size_t>({1, 256, SIZE_MAX}); break;
    case 4: draft.null_workspace = true; break;
    default: draft.null_context = true;
  }
}

}  // namespace

void mutate(Draft& draft, Random& random) {
  const int64_t kind = random.below(20);
  if (kind < 9) {
    if (TensorDraft* tensor = any_tensor(draft, random)) change_tensor(*tensor, random);
  } else if (kind < 14) {
    change_field(draft, random);
  } else if (kind < 17) {
    change_length_everywhere(draft, random);
  } else if (kind < 19) {
    change_all_tensors(draft, random);
  } else {
    change_context(draft, random);
  }
}

}  // namespace turnout::fuzz
