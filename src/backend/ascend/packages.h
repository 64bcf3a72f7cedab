#pragma once

// Operator packages that are installed beside CANN's own.

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "backend/ascend/cann/aclnn.h"

namespace sluice::ascend {

// The folders that CANN takes operators from: ASCEND_CUSTOM_OPP_PATH, then ASCEND_OPP_PATH/vendors.
std::vector<std::string> installed_packages();

// Any build of CANN's sources has the same vendor name as vllm-ascend's, so only the path tells.
bool is_vllm_ascend(const std::string& package);

std::string package_library(const std::string& package);
// The text of all its aclnn headers.
std::string package_headers(const std::string& package);

// A letter for the way in which a parameter is passed.
template <typename Param>
constexpr char parameter_code() {
  if (std::is_same_v<Param, Tensor>) return 'T';
  if (std::is_same_v<Param, aclnn::List>) return 'L';
  if (std::is_same_v<Param, aclnn::Text>) return 's';
  if (std::is_same_v<Param, aclnn::Int>) return 'i';
  if (std::is_same_v<Param, double>) return 'd';
  return std::is_same_v<Param, float> ? 'f' : '!';
}

// Those letters for the operator's first phase, as `headers` declare it. Empty if they do not.
std::string declared_parameter_codes(const std::string& headers, std::string_view name);

}  // namespace sluice::ascend
