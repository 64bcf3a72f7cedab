#include "convert/draft_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_write(const fs::path& path, const std::string& cause) {
  throw Error(concat("cannot write ", path.string(), ": ", cause));
}

[[noreturn]] void cannot_write(const fs::path& path) {
  cannot_write(path, std::generic_category().message(errno));
}

fs::path real_place(const fs::path& place) {
  const fs::path real = fs::weakly_canonical(fs::absolute(place));
  return real.has_filename() ? real : real.parent_path();
}

bool holds_only(const fs::path& folder, const fs::path& entry) {
  return std::ranges::all_of(fs::directory_iterator(folder),
                             [&](const fs::path& found) { return found == entry; });
}

}  // namespace

DraftFile::DraftFile(const fs::path& draft, fs::path finished)
    : finished_(std::move(finished)),
      descriptor_(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_.number() < 0) cannot_write(finished_);
}

void DraftFile::write(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written = pwrite(descriptor_.number(), static_cast<const char*>(data) + done,
                                   bytes - done, offset + done);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) cannot_write(finished_);
    done += written;
  }
}

void DraftFile::flush() const {
  if (fsync(descriptor_.number()) != 0) cannot_write(finished_);
}

fs::path DraftFolder::draft_of(const fs::path& place) {
  const fs::path real = real_place(place);
  return (fs::is_directory(real) ? real : real.parent_path()) /
         concat('.', real.filename().string(), ".partial");
}

DraftFolder::DraftFolder(const fs::path& place, int64_t bytes)
    : place_(real_place(place)), draft_(draft_of(place)) {
  if (fs::exists(place_) && !(fs::is_directory(place_) && holds_only(place_, draft_))) {
    cannot_write(place_, "it exists already; name a new folder");
  }
  if (mkdir(draft_.c_str(), 0777) != 0 && errno != EEXIST) cannot_write(place_);
  lock_ = FileDescriptor(open(draft_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (lock_.number() < 0) cannot_write(draft_);
  if (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    cannot_write(place_, "another process is writing it");
  }
  for (const fs::directory_entry& left : fs::directory_iterator(draft_)) fs::remove_all(left);

  const auto free = static_cast<int64_t>(fs::space(draft_).available);
  if (bytes <= free) return;
  discard();
  cannot_write(place_, concat("it needs ", format_bytes(bytes), ", and its disk has ",
                              format_bytes(free), " free"));
}

DraftFolder::~DraftFolder() {
  if (!committed_) discard();
}

void DraftFolder::discard() const {
  std::error_code ignored;
  fs::remove_all(draft_, ignored);
}

DraftFile DraftFolder::create(const fs::path& name) const {
  fs::create_directories((draft_ / name).parent_path());
  return {draft_ / name, place_ / name};
}

void DraftFolder::write(const fs::path& name, const std::string& content) const {
  const DraftFile file = create(name);
  file.write(0, content.data(), std::ssize(content));
  file.flush();
}

void DraftFolder::move_files_up() const {
  if (!holds_only(place_, draft_)) cannot_write(place_, "something else has written into it");
  std::vector<fs::path> files(fs::directory_iterator(draft_), {});
  // Until config.json arrives, nothing takes the folder for a model.
  std::partition(files.begin(), files.end(),
                 [](const fs::path& file) { return file.filename() != "config.json"; });
  for (const fs::path& file : files) {
    if (rename(file.c_str(), (place_ / file.filename()).c_str()) != 0) cannot_write(place_);
  }
  discard();
}

void DraftFolder::commit() {
  if (fsync(lock_.number()) != 0) cannot_write(place_);
  if (draft_.parent_path() == place_) {
    move_files_up();
  } else if (rename(draft_.c_str(), place_.c_str()) != 0) {
    cannot_write(place_);
  }
  committed_ = true;
}

}  // namespace sluice
