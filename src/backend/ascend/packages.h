#pragma once

#include <string>
#include <string_view>

namespace sluice::ascend {

// A package in ASCEND_CUSTOM_OPP_PATH or ASCEND_OPP_PATH/vendors that has its own kernel for this
// operator, named in snake case; or empty. CANN runs such a kernel behind its own entry point, and
// it may read its arguments differently.
std::string package_that_replaces(std::string_view op);

}  // namespace sluice::ascend
