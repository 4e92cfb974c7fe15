#include "python/arguments.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace turnout::bindings {
namespace {

// The table of C functions that a tensor type offers, or null. Types that have one are remembered, and kept
// alive.
const DLPackExchangeAPI* exchange_api_of(nb::handle type) {
  static std::vector<std::pair<PyObject*, const DLPackExchangeAPI*>> known;
  for (const auto& [known_type, api] : known) {
    if (known_type == type.ptr()) return api;
  }
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->header.version.major != DLPACK_MAJOR_VERSION) return nullptr;
  known.emplace_back(type.inc_ref().ptr(), api);
  return api;
}

std::string_view view_of(nb::handle text) {
  Py_ssize_t length = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(text.ptr(), &length);
  if (characters == nullptr) nb::raise_python_error();
  return {characters, static_cast<size_t>(length)};
}

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): tensors_ is filled as it is used
Arguments::Arguments(const Operation& operation, const nb::args& more, const nb::kwargs& keywords)
    : operation_(operation) {
  std::memcpy(bytes_.data(), &operation.args_bytes, sizeof(size_t));
  set_all(keywords);
  for (const nb::handle fields : more) set_all(nb::cast<nb::dict>(fields));
}

void Arguments::set_all(const nb::dict& keywords) {
  for (const auto [key, value] : keywords) {
    const auto place = operation_.places.find(view_of(key));
    if (place == operation_.places.end()) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): both views end before a NUL.
      nb::raise_type_error("turnout_%s has no argument %s", operation_.name.data(), view_of(key).data());
    }
    if (!value.is_none()) set(operation_.fields[place->second], value);
  }
}

void Arguments::set(const Field& field, nb::handle value) {
  const auto store = [&](auto member, size_t skip = 0) {
    std::memcpy(&bytes_[field.offset + skip], static_cast<const void*>(&member), sizeof(member));
  };
  switch (field.kind) {
    case FieldKind::kTensor: return store(read_tensor(field, value));
    case FieldKind::kInt32:
      return store(static_cast<int32_t>(read_integer(field, value, INT32_MIN, INT32_MAX)));
    case FieldKind::kInt64: return store(read_integer(field, value, INT64_MIN, INT64_MAX));
    case FieldKind::kChoice: return store(read_choice(field, value));
    case FieldKind::kFloat: {
      double number = 0;
      // Reading a tensor would wait for its device and drop its gradient.
      const bool is_tensor = !nb::isinstance<nb::float_>(value) && exchange_api_of(value.type()) != nullptr;
      if (is_tensor || !nb::try_cast(value, number))
        throw nb::type_error(complaint(field, "a number", value).c_str());
      return store(static_cast<float>(number));
    }
    case FieldKind::kInt64List: {
      std::vector<int64_t>& list = lists_.emplace_back();
      for (const nb::handle item : value) list.push_back(read_integer(field, item, INT64_MIN, INT64_MAX));
      store(list.data());
      return store(static_cast<int64_t>(list.size()), sizeof(void*));
    }
  }
}

const DLTensor* Arguments::read_tensor(const Field& field, nb::handle value) {
  DLTensor& tensor = tensors_.at(tensor_count_++);
  if (const DLPackExchangeAPI* api = exchange_api_of(value.type())) {
    if (api->dltensor_from_py_object_no_sync(value.ptr(), &tensor) != 0) nb::raise_python_error();
    framework_ = api;
  } else if (nb::isinstance<TensorSpec>(value)) {
    auto& spec = nb::cast<TensorSpec&>(value);
    tensor = {nullptr,    {spec.device, 0},  static_cast<int32_t>(spec.shape.size()),
              spec.dtype, spec.shape.data(), nullptr,
              0};
  } else {
    throw nb::type_error(complaint(field, "a tensor", value.type()).c_str());
  }
  return &tensor;
}

int64_t Arguments::read_integer(const Field& field, nb::handle value, int64_t low, int64_t high) const {
  if (PyIndex_Check(value.ptr()) == 0) throw nb::type_error(complaint(field, "an integer", value).c_str());
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (integer == -1 && PyErr_Occurred() != nullptr) nb::raise_python_error();
  if (overflow != 0 || integer < low || integer > high) {
    const std::string rule = "between " + std::to_string(low) + " and " + std::to_string(high);
    throw nb::value_error(complaint(field, rule, value).c_str());
  }
  return integer;
}

int32_t Arguments::read_choice(const Field& field, nb::handle value) const {
  if (nb::isinstance<nb::str>(value)) {
    const auto found = std::ranges::find(field.choices, view_of(value));
    if (found != field.choices.end()) return static_cast<int32_t>(found - field.choices.begin());
  }
  std::string rule;
  for (const std::string_view choice : field.choices) {
    rule.append(rule.empty() ? "one of '" : ", '").append(choice).append("'");
  }
  throw nb::value_error(complaint(field, rule, value).c_str());
}

std::string Arguments::complaint(const Field& field, const std::string& rule, nb::handle value) const {
  return "turnout_" + std::string(operation_.name) + ": " + std::string(field.name) + " must be " + rule +
         ", got " + nb::repr(value).c_str();
}

}  // namespace turnout::bindings
