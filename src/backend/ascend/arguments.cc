#include "backend/ascend/arguments.h"

#include "backend/ascend/libraries.h"
#include "base/text.h"

namespace sluice::ascend {
namespace {

template <typename Descriptor>
Descriptor* keep(Descriptor* made, std::vector<Descriptor*>& owned) {
  if (made == nullptr) throw_cann_error(-1, "making an operator's descriptor");
  owned.push_back(made);
  return made;
}

}  // namespace

Arguments::~Arguments() {
  for (const acl::Tensor* tensor : tensors_) descriptors().aclDestroyTensor(tensor);
  for (const acl::TensorList* list : lists_) descriptors().aclDestroyTensorList(list);
  for (const acl::Scalar* scalar : scalars_) descriptors().aclDestroyScalar(scalar);
  for (const acl::IntArray* array : arrays_) descriptors().aclDestroyIntArray(array);
}

acl::Tensor* Arguments::convert(const Tensor& tensor) {
  if (!tensor.present()) return nullptr;
  // CANN copies a view that is not the whole of its storage, so a contiguous one poses as that.
  const bool whole = tensor.contiguous();
  const Dims strides = whole ? tensor.reshaped(tensor.dims).strides : tensor.strides;
  Dims stored = whole ? tensor.dims : Dims{tensor.storage_size};
  if (tensor.nz) stored = nz_storage_dims(tensor.type, tensor.dims);
  return keep(descriptors().aclCreateTensor(
                  tensor.dims.data(), tensor.dims.size(), tensor.type, strides.data(),
                  whole ? 0 : tensor.offset, tensor.nz ? acl::Format::kFractalNz : acl::Format::kNd,
                  stored.data(), stored.size(), whole ? tensor.data() : tensor.storage),
              tensors_);
}

acl::TensorList* Arguments::convert(const aclnn::List& list) {
  const acl::Tensor* only = convert(list.only);
  if (only == nullptr) return nullptr;
  acl::TensorList* made = keep(descriptors().aclCreateTensorList(&only, 1), lists_);
  tensors_.pop_back();  // the list owns it now
  return made;
}

acl::Scalar* Arguments::convert(aclnn::Scalar scalar) {
  int32_t whole = scalar.type == Type::kInt32 ? static_cast<int32_t>(scalar.value) : 0;
  void* value = scalar.type == Type::kInt32 ? static_cast<void*>(&whole) : &scalar.value;
  return keep(descriptors().aclCreateScalar(value, scalar.type), scalars_);
}

acl::IntArray* Arguments::convert(const aclnn::Ints& values) {
  if (values.empty()) return nullptr;
  return keep(descriptors().aclCreateIntArray(values.data(), values.size()), arrays_);
}

std::string describe(const Tensor& tensor) { return tensor.describe(); }
std::string describe(const aclnn::List& list) { return list.only.describe(); }
std::string describe(aclnn::Scalar scalar) { return concat(scalar.value); }
std::string describe(const aclnn::Ints& values) { return concat('{', join(values), '}'); }
std::string describe(aclnn::Text text) { return text == nullptr ? "null" : concat('"', text, '"'); }
std::string describe(Type type) { return concat(static_cast<int>(type)); }
std::string describe(double number) { return concat(number); }

}  // namespace sluice::ascend
