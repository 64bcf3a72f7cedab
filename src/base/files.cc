#include "base/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

std::error_code write_new_file(const std::filesystem::path& file, std::string_view content) {
  std::FILE* stream = std::fopen(file.c_str(), "wxe");
  if (stream == nullptr) return {errno, std::generic_category()};
  const bool written = std::fwrite(content.data(), 1, content.size(), stream) == content.size() &&
                       std::fflush(stream) == 0 && fsync(fileno(stream)) == 0;
  int error = written ? 0 : errno;
  if (std::fclose(stream) != 0 && written) error = errno;
  return {error, std::generic_category()};
}

}  // namespace

void replace_file(const std::filesystem::path& file, std::string_view content) {
  const auto failure = [&](const std::string& cause) {
    return Error(concat("cannot write ", file.string(), ": ", cause));
  };
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(file, error);
  if (exists(status) && !is_regular_file(status)) throw failure("it is not a regular file");
  const std::filesystem::path target = std::filesystem::weakly_canonical(file, error);
  if (error) throw failure(error.message());

  const std::filesystem::path draft = concat(target.string(), '.', std::random_device()(), ".tmp");
  error = write_new_file(draft, content);
  if (!error) std::filesystem::rename(draft, target, error);
  if (!error) return;
  std::error_code ignored;
  std::filesystem::remove(draft, ignored);
  throw failure(error.message());
}

}  // namespace sluice
