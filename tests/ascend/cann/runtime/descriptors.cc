// libnnopbase: what operators take as arguments.
#include <cstring>

#include "core/operator.h"

namespace stand_in {
namespace {

template <typename Descriptor>
void* create(const char* function, const std::function<void(Descriptor&)>& fill) {
  void* handle = nullptr;
  entry(function, kOperatorInvalid, [&] {
    const auto descriptor = std::make_shared<Descriptor>();
    fill(*descriptor);
    handle = issue("descriptor", descriptor);
  });
  return handle;
}

template <typename Descriptor>
Status destroy(const char* function, const void* handle) {
  return entry(function, kOperatorInvalid, [&] {
    if (handle == nullptr) return;
    look_up<Descriptor>(handle, kOperatorInvalid);
    retire(handle);
  });
}

template <typename T>
double read_scalar(const void* value) {
  T number;
  std::memcpy(&number, value, sizeof number);
  return static_cast<double>(number);
}

}  // namespace

CANN_API void* aclCreateTensor(const int64_t* shape, uint64_t rank, Type type,
                               const int64_t* strides, int64_t offset, Format format,
                               const int64_t* storage, uint64_t storage_rank, void* data) {
  return create<TensorDescriptor>(__func__, [&](TensorDescriptor& descriptor) {
    REQUIRE_GIVEN((shape != nullptr || rank == 0) && (storage != nullptr || storage_rank == 0));
    const Shape view(shape, rank);
    descriptor.tensor = {.present = true,
                         .type = type,
                         .format = format,
                         .shape = view,
                         .strides = strides ? Shape(strides, rank) : view.dense_strides(),
                         .storage = Shape(storage, storage_rank),
                         .offset = offset,
                         .address = address_of(data) + offset * size_of(type)};
  });
}

CANN_API void* aclCreateScalar(const void* value, Type type) {
  return create<ScalarDescriptor>(__func__, [&](ScalarDescriptor& scalar) {
    REQUIRE_GIVEN(value != nullptr);
    MODELLED(type == kF32 || type == kF64 || type == kInt32 || type == kInt64);
    scalar.present = true;
    scalar.type = type;
    if (type == kF32) scalar.value = read_scalar<float>(value);
    if (type == kF64) scalar.value = read_scalar<double>(value);
    if (type == kInt32) scalar.value = read_scalar<int32_t>(value);
    if (type == kInt64) scalar.value = read_scalar<int64_t>(value);
  });
}

CANN_API void* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return create<ArrayDescriptor>(
      __func__, [&](ArrayDescriptor& array) { array.values.assign(values, values + count); });
}

CANN_API void* aclCreateTensorList(const void* const* tensors, uint64_t count) {
  return create<ListDescriptor>(
      __func__, [&](ListDescriptor& list) { list.tensors.assign(tensors, tensors + count); });
}

CANN_API Status aclDestroyTensor(const void* tensor) {
  return destroy<TensorDescriptor>(__func__, tensor);
}

CANN_API Status aclDestroyScalar(const void* scalar) {
  return destroy<ScalarDescriptor>(__func__, scalar);
}

CANN_API Status aclDestroyIntArray(const void* array) {
  return destroy<ArrayDescriptor>(__func__, array);
}

// A list owns its tensors.
CANN_API Status aclDestroyTensorList(const void* list) {
  if (const auto descriptor = std::dynamic_pointer_cast<ListDescriptor>(find_object(list))) {
    for (const void* tensor : descriptor->tensors)
      if (const Status status = aclDestroyTensor(tensor)) return status;
  }
  return destroy<ListDescriptor>(__func__, list);
}

}  // namespace stand_in
