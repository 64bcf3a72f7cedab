#include "backend/ascend/packages.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/text.h"

namespace sluice::ascend {
namespace {

std::vector<std::string> split_at(char separator, const std::string& text) {
  std::vector<std::string> pieces;
  std::istringstream rest(text);
  for (std::string piece; std::getline(rest, piece, separator);) pieces.push_back(piece);
  return pieces;
}

char declared_code(const std::string& parameter) {
  constexpr std::array<std::pair<const char*, char>, 6> kCodes = {{{"aclTensorList", 'L'},
                                                                   {"aclTensor", 'T'},
                                                                   {"char", 's'},
                                                                   {"int64_t", 'i'},
                                                                   {"double", 'd'},
                                                                   {"float", 'f'}}};
  for (const auto& [type, code] : kCodes) {
    if (parameter.find(type) != std::string::npos) return code;
  }
  return '?';
}

}  // namespace

std::vector<std::string> installed_packages() {
  std::vector<std::string> packages;
  if (const char* paths = std::getenv("ASCEND_CUSTOM_OPP_PATH")) packages = split_at(':', paths);
  std::error_code ignored;
  if (const char* root = std::getenv("ASCEND_OPP_PATH")) {
    const auto custom = std::ssize(packages);
    for (const auto& vendor :
         std::filesystem::directory_iterator(concat(root, "/vendors"), ignored))
      packages.push_back(vendor.path());
    std::sort(packages.begin() + custom, packages.end());
  }
  std::erase_if(packages, [&](const std::string& package) {
    return !std::filesystem::exists(package_library(package), ignored);
  });
  return packages;
}

bool is_vllm_ascend(const std::string& package) {
  return package.find("vllm_ascend") != std::string::npos;
}

std::string package_library(const std::string& package) {
  return package + "/op_api/lib/libcust_opapi.so";
}

std::string package_headers(const std::string& package) {
  std::ostringstream text;
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(package + "/op_api/include", ignored)) {
    if (entry.path().extension() != ".h") continue;
    text << std::ifstream(entry.path()).rdbuf();
    text.clear();
  }
  return text.str();
}

std::string declared_parameter_codes(const std::string& headers, std::string_view name) {
  const std::string opening = concat("aclnn", name, "GetWorkspaceSize(");
  const size_t found = headers.find(opening);
  if (found == std::string::npos) return "";
  const size_t first = found + opening.size();
  const std::vector<std::string> parameters =
      split_at(',', headers.substr(first, headers.find(')', first) - first));
  std::string codes;
  // The last two are the workspace's size and the executor.
  for (size_t index = 0; index + 2 < parameters.size(); ++index)
    codes += declared_code(parameters[index]);
  return codes;
}

}  // namespace sluice::ascend
