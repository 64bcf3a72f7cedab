#pragma once

#include <map>
#include <string>

#include "backend/ascend/cann/acl.h"
#include "backend/ascend/cann/aclnn.h"
#include "backend/ascend/cann/hccl.h"
#include "backend/ascend/kernels/launches.h"

namespace sluice::ascend {

// Each opens its library on first use, for good. Throws DeviceError, saying what to install.
const acl::Runtime& runtime();
const acl::Descriptors& descriptors();
const hccl::Library& collectives();

// sluice's own kernels for a chip. Throws DeviceError, saying why, if there are none.
const kernels::Library& custom_kernels(std::string_view chip);

// Throws DeviceError with `what`, the status and CANN's own message.
[[noreturn]] void throw_cann_error(int status, const std::string& what);

inline void check(acl::Error status, const char* what) {
  if (status != acl::kSuccess) throw_cann_error(status, what);
}

// CANN's operators.
class Operators {
 public:
  struct Entry {
    void* plan = nullptr;
    acl::Error (*launch)(void* workspace, uint64_t bytes, acl::Executor*, acl::Stream) = nullptr;
  };

  Operators();

  bool has(const aclnn::Symbol& symbol) const { return entries_.contains(&symbol); }
  const Entry& entry(const aclnn::Symbol& symbol) const;

 private:
  std::map<const aclnn::Symbol*, Entry> entries_;
};

}  // namespace sluice::ascend
