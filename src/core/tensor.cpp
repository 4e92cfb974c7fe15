#include "core/tensor.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "core/error.h"

namespace turnout {
namespace {

struct TypeEntry {
  DLDataTypeCode code;
  const char* name;
};

// In the order of DType.
constexpr std::array<TypeEntry, 16> kTypes{{{kDLFloat, "float32"},
                                            {kDLBfloat, "bfloat16"},
                                            {kDLFloat, "float16"},
                                            {kDLFloat, "float64"},
                                            {kDLInt, "int8"},
                                            {kDLInt, "int16"},
                                            {kDLInt, "int32"},
                                            {kDLInt, "int64"},
                                            {kDLUInt, "uint8"},
                                            {kDLUInt, "uint16"},
                                            {kDLUInt, "uint32"},
                                            {kDLUInt, "uint64"},
                                            {kDLBool, "bool"},
                                            {kDLFloat8_e4m3fn, "float8_e4m3fn"},
                                            {kDLFloat8_e5m2, "float8_e5m2"},
                                            {kDLFloat8_e8m0fnu, "float8_e8m0fnu"}}};

// No real tensor comes near this many elements, and byte offsets below it cannot overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 48;

DType read_dtype(DLDataType type, const char* name) {
  for (size_t index = 0; index < kTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (type.code == kTypes[index].code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  if (type.code == kDLComplex) fail(TURNOUT_INVALID_TYPE, name, " must be real, got complex", int{type.bits});
  fail(TURNOUT_INVALID_TYPE, name, " must have a supported element type, got DLPack code ", int{type.code},
       ", ", int{type.bits}, " bits, ", type.lanes, " lanes");
}

std::string format_shape(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t length : shape) {
    text += (text.empty() ? "" : ", ") + (length == kAnyLength ? "any" : std::to_string(length));
  }
  return "[" + text + "]";
}

bool product_fits(int64_t a, int64_t b) {
  int64_t product = 0;
  return !__builtin_mul_overflow(a, b, &product) && product <= kMaxExtent;
}

}  // namespace

const char* name_of(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)).name; }

Tensor::Tensor(const DLTensor& tensor, const char* name)
    : name_(name), dtype_(read_dtype(tensor.dtype, name)), rank_(tensor.ndim), numel_(1) {
  require(rank_ >= 0 && rank_ <= kMaxRank, name, " must have at most ", kMaxRank, " axes, got ", rank_);
  require(rank_ == 0 || tensor.shape != nullptr, name, " must have a shape, got NULL");
  int64_t packed_stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    const int64_t length = tensor.shape[axis];
    require(length >= 0 && product_fits(packed_stride, length), name,
            " must have between 0 and 2^48 elements, got length ", length, " on axis ", axis);
    // Frameworks report any stride for an axis that is never stepped along.
    const int64_t stride = tensor.strides != nullptr && length > 1 ? tensor.strides[axis] : packed_stride;
    require(stride >= 0 && product_fits(stride, length), name,
            " must have strides that are not negative and span at most 2^48 elements, got ", stride,
            " on axis ", axis);
    shape_[axis] = length;
    strides_[axis] = stride;
    numel_ *= length;
    packed_stride *= std::max<int64_t>(length, 1);
  }
  if (tensor.data != nullptr) data_ = static_cast<char*>(tensor.data) + tensor.byte_offset;
  require(reinterpret_cast<uintptr_t>(data_) % size_of(dtype_) == 0, name, " must be aligned to its ",
          size_of(dtype_), "-byte elements, got address ", data_);
}

bool Tensor::is_contiguous() const {
  int64_t packed_stride = 1;
  for (int axis = rank_ - 1; axis >= 0 && numel_ > 0; --axis) {
    if (strides_[axis] != packed_stride) return false;
    packed_stride *= shape_[axis];
  }
  return true;
}

const Tensor& Tensor::expect_shape(std::initializer_list<int64_t> shape) const {
  const auto matches = [](int64_t wanted, int64_t length) {
    return wanted == kAnyLength || wanted == length;
  };
  if (*this && !std::ranges::equal(shape, std::span(shape_).first(rank_), matches)) {
    fail(TURNOUT_INVALID_VALUE, name_, " must have shape ", format_shape(shape), ", got ", *this);
  }
  return *this;
}

const Tensor& Tensor::expect_shape_of(const Tensor& other) const {
  require(!*this || (rank_ == other.rank_ && shape_ == other.shape_), name_, " must have the shape of ",
          other.name_, ", ", other, ", got ", *this);
  return *this;
}

const Tensor& Tensor::expect_dtype(std::initializer_list<DType> dtypes) const {
  if (!*this || std::ranges::find(dtypes, dtype_) != dtypes.end()) return *this;
  std::string names;
  for (const DType& dtype : dtypes) {
    if (!names.empty()) names += &dtype == dtypes.end() - 1 ? " or " : ", ";
    names += name_of(dtype);
  }
  fail(TURNOUT_INVALID_TYPE, name_, " must be ", names, ", got ", name_of(dtype_));
}

const Tensor& Tensor::expect_dtype_of(const Tensor& other) const {
  if (*this && dtype_ != other.dtype_) {
    fail(TURNOUT_INVALID_TYPE, name_, " must have the type of ", other.name_, ", ", name_of(other.dtype_),
         ", got ", name_of(dtype_));
  }
  return *this;
}

const Tensor& Tensor::expect_float() const {
  return expect_dtype({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

const Tensor& Tensor::expect_any_float() const {
  return expect_dtype({DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64});
}

const Tensor& Tensor::expect_index() const { return expect_dtype({DType::kInt32, DType::kInt64}); }

const Tensor& Tensor::expect_contiguous() const {
  if (!is_contiguous()) {
    fail(TURNOUT_INVALID_VALUE, name_, " must be contiguous, got shape ", *this, " with strides ",
         format_shape(std::span(strides_).first(rank_)));
  }
  return *this;
}

const Tensor& Tensor::expect_int32_lengths() const {
  require(std::ranges::max(shape_) <= INT32_MAX, name_, " must have fewer than 2^31 elements per axis, got ",
          *this);
  return *this;
}

const Tensor& Tensor::expect_no_self_overlap() const {
  if (is_contiguous()) return *this;
  std::array<std::pair<int64_t, int64_t>, kMaxRank> axes{};
  std::ranges::transform(strides_, shape_, axes.begin(),
                         [](int64_t a, int64_t b) { return std::pair(a, b); });
  std::ranges::sort(axes);
  int64_t extent = 1;
  for (const auto& [stride, length] : axes) {
    if (length <= 1) continue;
    if (stride < extent) {
      fail(TURNOUT_INVALID_VALUE, name_, " is an output and must not overlap itself, got shape ", *this,
           " with strides ", format_shape(std::span(strides_).first(rank_)));
    }
    extent += stride * (length - 1);
  }
  return *this;
}

Matrix Tensor::matrix() const {
  if (!*this) return {};
  require(rank_ <= 2, name_, " must have at most 2 axes, got ", *this);
  if (rank_ == 2) return {data_, shape_[0], shape_[1], strides_[0], strides_[1], dtype_};
  return {data_, numel_, 1, rank_ == 1 ? strides_[0] : 1, 1, dtype_};
}

MatrixStack Tensor::stack() const {
  if (!*this) return {};
  expect_shape({kAnyLength, kAnyLength, kAnyLength});
  return {{data_, shape_[1], shape_[2], strides_[1], strides_[2], dtype_}, shape_[0], strides_[0]};
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << format_shape(std::span(tensor.shape_).first(tensor.rank_));
}

}  // namespace turnout
