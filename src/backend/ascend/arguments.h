#pragma once

#include <string>
#include <vector>

#include "backend/ascend/cann/aclnn.h"

namespace sluice::ascend {

// Turns one launch's arguments into what CANN takes, and owns the descriptors.
class Arguments {
 public:
  Arguments() = default;
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments();

  acl::Tensor* convert(const Tensor& tensor);
  acl::TensorList* convert(const aclnn::List& list);
  acl::Scalar* convert(aclnn::Scalar scalar);
  acl::IntArray* convert(const aclnn::Ints& values);
  template <typename Plain>
  Plain convert(Plain value) {
    return value;
  }

 private:
  std::vector<acl::Tensor*> tensors_;
  std::vector<acl::TensorList*> lists_;
  std::vector<acl::Scalar*> scalars_;
  std::vector<acl::IntArray*> arrays_;
};

// For error messages.
std::string describe(const Tensor& tensor);
std::string describe(const aclnn::List& list);
std::string describe(aclnn::Scalar scalar);
std::string describe(const aclnn::Ints& values);
std::string describe(aclnn::Text text);
std::string describe(Type type);
std::string describe(double number);

}  // namespace sluice::ascend
