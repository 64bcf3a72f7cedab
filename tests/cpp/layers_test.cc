// The folders of src/ depend on each other only as the architecture says.

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "base/function_ref.h"

namespace sluice {
namespace {

void for_each_line(const std::string& folder,
                   FunctionRef<void(const std::filesystem::path&, const std::string&)> check) {
  const auto root = std::filesystem::path(SLUICE_SOURCE_DIR) / "src" / folder;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) check(entry.path(), line);
  }
}

TEST(Layers, AFolderIncludesNoneThatComesAfterIt) {
  const std::vector<std::string> folders = {
      "base", "spec",    "checkpoint", "plan",     "convert", "cache",    "scheduler",  "comm",
      "moe",  "backend", "model",      "executor", "engine",  "operator", "diagnostics"};
  for (auto folder = folders.begin(); folder != folders.end(); ++folder) {
    for_each_line(*folder, [&](const std::filesystem::path& file, const std::string& line) {
      if (!line.starts_with("#include")) return;
      for (auto later = folder + 1; later != folders.end(); ++later)
        EXPECT_FALSE(line.starts_with("#include \"" + *later + '/')) << file << ": " << line;
    });
  }
}

TEST(Layers, ThePlannerNamesNoDeviceAndReadsNoEnvironment) {
  for_each_line("plan", [](const std::filesystem::path& file, const std::string& line) {
    for (const char* word : {"cpu\"", "cuda", "CUDA", "\"ascend", " ascend", "Ascend", "HCCL",
                             "getenv", "environment"})
      EXPECT_EQ(line.find(word), std::string::npos) << file << ": " << line;
  });
}

}  // namespace
}  // namespace sluice
