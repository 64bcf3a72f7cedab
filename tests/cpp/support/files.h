#pragma once

#include <filesystem>
#include <string>

namespace sluice::test {

// A new folder, removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }
  // Makes the folders on the way.
  void write(const std::string& name, const std::string& content) const;
  std::string read(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

// Writes a greedy checkpoint, with the weights that `random_checkpoint` gives.
void write_checkpoint(const ScratchFolder& folder, const std::string& config);

}  // namespace sluice::test
