#include "backend/ascend/packages.h"

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <vector>

namespace sluice::ascend {

std::string package_that_replaces(std::string_view op) {
  namespace fs = std::filesystem;
  std::vector<fs::path> packages;
  std::error_code ignored;
  if (const char* paths = std::getenv("ASCEND_CUSTOM_OPP_PATH")) {
    std::istringstream list(paths);
    for (std::string path; std::getline(list, path, ':');) packages.emplace_back(path);
  }
  if (const char* root = std::getenv("ASCEND_OPP_PATH")) {
    for (const auto& vendor : fs::directory_iterator(fs::path(root) / "vendors", ignored))
      packages.push_back(vendor.path());
  }
  for (const fs::path& package : packages) {
    for (const auto& chip :
         fs::directory_iterator(package / "op_impl/ai_core/tbe/kernel", ignored)) {
      if (fs::exists(chip.path() / op, ignored)) return package;
    }
  }
  return "";
}

}  // namespace sluice::ascend
