#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "base/file_descriptor.h"

namespace sluice {

// A file of a DraftFolder. Any thread may write. Errors name the finished file.
class DraftFile {
 public:
  DraftFile(const std::filesystem::path& draft, std::filesystem::path finished);

  void write(int64_t offset, const void* data, int64_t bytes) const;
  void flush() const;

 private:
  std::filesystem::path finished_;
  FileDescriptor descriptor_;
};

// A folder that appears whole or not at all. It is built under a hidden name beside its place, and
// removed unless it is committed. One that a killed process left is reused. Where the place is an
// empty folder already, that folder stays: the draft is built inside it, and its files move up.
class DraftFolder {
 public:
  // Throws Error if `place` exists and is not an empty folder, or its disk lacks `bytes`.
  DraftFolder(const std::filesystem::path& place, int64_t bytes);
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;
  ~DraftFolder();

  static std::filesystem::path draft_of(const std::filesystem::path& place);

  DraftFile create(const std::filesystem::path& name) const;
  void write(const std::filesystem::path& name, const std::string& content) const;
  // Its files must have been flushed.
  void commit();

 private:
  void discard() const;
  void move_files_up() const;

  std::filesystem::path place_;
  std::filesystem::path draft_;
  FileDescriptor lock_;
  bool committed_ = false;
};

}  // namespace sluice
