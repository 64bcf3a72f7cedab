#include "backend/ascend/tensor.h"

#include "base/numbers.h"
#include "base/text.h"

namespace sluice::ascend {
namespace {

Dims packed_strides(const Dims& dims) {
  Dims strides(dims.size(), 1);
  for (size_t axis = dims.size() - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * dims[axis];
  return strides;
}

const char* type_name(Type type) {
  switch (type) {
    case Type::kF32:
      return "f32";
    case Type::kF16:
      return "f16";
    case Type::kBf16:
      return "bf16";
    case Type::kInt8:
      return "int8";
    case Type::kInt32:
      return "int32";
    case Type::kInt64:
      return "int64";
    default:
      return "bool";
  }
}

}  // namespace

int type_bytes(Type type) {
  if (type == Type::kInt64) return 8;
  if (type == Type::kF32 || type == Type::kInt32) return 4;
  return type == Type::kF16 || type == Type::kBf16 ? 2 : 1;
}

Type type_of(DType dtype) {
  if (dtype == DType::kBf16) return Type::kBf16;
  if (dtype == DType::kF16) return Type::kF16;
  return dtype == DType::kF32 ? Type::kF32 : Type::kInt8;
}

int64_t element_count(const Dims& dims) {
  int64_t count = 1;
  for (const int64_t dim : dims) count *= dim;
  return count;
}

Dims nz_storage_dims(Type type, const Dims& dims) {
  const int64_t outputs = panel_outputs(type);
  Dims stored(dims.begin(), dims.end() - 2);
  stored.insert(stored.end(),
                {ceil_div(dims.back(), outputs),
                 ceil_div<int64_t>(dims[dims.size() - 2], kPanelInputs), kPanelInputs, outputs});
  return stored;
}

Tensor Tensor::over(std::byte* storage, Type type, const Dims& dims) {
  Tensor tensor;
  tensor.storage = storage;
  tensor.storage_size = element_count(dims);
  tensor.type = type;
  return tensor.reshaped(dims);
}

bool Tensor::contiguous() const {
  int64_t packed = 1;
  for (size_t axis = dims.size(); axis-- > 0; packed *= dims[axis]) {
    if (dims[axis] > 1 && strides[axis] != packed) return false;
  }
  return true;
}

Tensor Tensor::slice(int axis, int64_t first, int64_t count) const {
  Tensor part = *this;
  part.offset += first * strides[axis];
  part.dims[axis] = count;
  return part;
}

Tensor Tensor::split(int axis, int64_t parts) const {
  Tensor view = *this;
  view.dims[axis] /= parts;
  view.strides.insert(view.strides.begin() + axis, strides[axis] * view.dims[axis]);
  view.dims.insert(view.dims.begin() + axis, parts);
  return view;
}

Tensor Tensor::transposed() const {
  Tensor view = *this;
  view.dims = {dims[1], dims[0]};
  view.strides = {strides[1], strides[0]};
  return view;
}

Tensor Tensor::reshaped(const Dims& new_dims) const {
  Tensor view = *this;
  view.dims = new_dims;
  view.strides = packed_strides(new_dims);
  return view;
}

std::string Tensor::describe() const {
  if (!present()) return "null";
  return concat(type_name(type), '[', join(dims), ']', nz ? " NZ" : "",
                contiguous() ? "" : concat(" strides [", join(strides), ']'));
}

}  // namespace sluice::ascend
