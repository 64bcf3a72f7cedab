#include "cache/disk_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <random>

#include "base/file_descriptor.h"
#include "base/text.h"
#include "plan/plan.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormatFolder = "sluice-cache-v1";
constexpr const char* kDraftEnding = ".tmp";

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// With O_NONBLOCK, a pipe in an entry's place cannot hang it.
File open_entry(const fs::path& path, int flags, const char* mode) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
  return {descriptor < 0 ? nullptr : fdopen(descriptor, mode), std::fclose};
}

// It covers the name, so that no entry passes for another.
uint64_t checksum(std::string_view name, std::span<const std::byte> bytes) {
  const std::hash<std::string_view> hash;
  return hash(name) ^ hash({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

// Returns the cause of a failure.
std::error_code write_entry(const fs::path& path, std::span<const std::byte> bytes) {
  const fs::path draft = concat(path.string(), '.', std::random_device()(), kDraftEnding);
  const uint64_t sum = checksum(path.filename().string(), bytes);
  File file = open_entry(draft, O_WRONLY | O_CREAT | O_EXCL, "w");
  if (file && std::fwrite(bytes.data(), bytes.size(), 1, file.get()) == 1 &&
      std::fwrite(&sum, sizeof(sum), 1, file.get()) == 1 && std::fclose(file.release()) == 0 &&
      std::rename(draft.c_str(), path.c_str()) == 0)
    return {};
  const std::error_code error(errno, std::generic_category());
  unlink(draft.c_str());
  return error;
}

// Returns why it is of no use, if so.
std::string make_private_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder.parent_path(), error);
  if (error) return error.message();
  struct stat status = {};
  if ((mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) || lstat(folder.c_str(), &status) != 0)
    return std::generic_category().message(errno);
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid())
    return concat("its ", kFormatFolder, " is not a folder that this user owns");
  return chmod(folder.c_str(), 0700) == 0 ? "" : std::generic_category().message(errno);
}

}  // namespace

DiskStore::DiskStore(const fs::path& parent, int64_t capacity)
    : folder_(fs::absolute(parent) / kFormatFolder), capacity_(capacity) {
  if (const std::string problem = make_private_folder(folder_); !problem.empty())
    throw PlanError(concat("cannot use cache_dir ", parent.string(), ": ", problem));
  scan(0);
  thread_ = std::thread([this] { serve(); });
}

DiskStore::~DiskStore() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

bool DiskStore::contains(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  return names_.contains(name);
}

std::vector<std::string> DiskStore::names_starting(const std::string& prefix) const {
  const std::lock_guard lock(mutex_);
  return {names_.lower_bound(prefix), names_.lower_bound(prefix + '~')};
}

bool DiskStore::read(const std::string& name, std::span<std::byte> out) const {
  const File file = open_entry(folder_ / name, O_RDONLY, "r");
  uint64_t sum = 0;
  return file && std::fread(out.data(), out.size(), 1, file.get()) == 1 &&
         std::fread(&sum, sizeof(sum), 1, file.get()) == 1 && sum == checksum(name, out);
}

void DiskStore::remove(std::span<const std::string> names) {
  for (const std::string& name : names) unlink((folder_ / name).c_str());
  const std::lock_guard lock(mutex_);
  for (const std::string& name : names) names_.erase(name);
}

bool DiskStore::has_room(bool waits) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, std::chrono::milliseconds(waits ? 5 : 0),
                           [&] { return queued_bytes_ < kDiskQueueBytes; });
}

void DiskStore::write(const std::string& name, Contents contents) {
  enqueue({{name}, std::move(contents)});
}

void DiskStore::touch(std::vector<std::string> names) {
  if (!names.empty()) enqueue({std::move(names)});
}

void DiskStore::enqueue(Job job) {
  const std::lock_guard lock(mutex_);
  if (job.contents.size > 0) names_.insert(job.names.front());
  queued_bytes_ += job.contents.size;
  jobs_.push_back(std::move(job));
  changed_.notify_all();
}

void DiskStore::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job& job = jobs_.front();
    lock.unlock();
    run(job);
    job.contents.data.reset();
    lock.lock();
    queued_bytes_ -= job.contents.size;
    jobs_.pop_front();
    changed_.notify_all();
  }
}

void DiskStore::run(const Job& job) {
  const auto bytes =
      static_cast<int64_t>(job.contents.size > 0 ? job.contents.size + sizeof(uint64_t) : 0);
  if (bytes > allowance_ || Clock::now() - last_scan_ > std::chrono::minutes(1)) scan(bytes);
  std::error_code error;
  if (job.contents.size == 0) {
    auto time = fs::file_time_type::clock::now();
    for (const std::string& name : job.names)
      fs::last_write_time(folder_ / name, time -= std::chrono::nanoseconds(100), error);
    return;
  }
  allowance_ -= bytes;
  error = write_entry(folder_ / job.names.front(), job.contents.bytes());
  if (!error) return;
  remove(job.names);
  if (error == std::errc::no_such_file_or_directory) allowance_ = 0;
  if (!std::exchange(has_warned_, true))
    std::cerr << concat("sluice: cannot write to cache_dir: ", error.message(),
                        "; some prompts will be computed again\n");
}

void DiskStore::scan(int64_t needed) {
  struct Found {
    fs::file_time_type time;
    std::string name;
    int64_t bytes;
  };
  std::vector<Found> files;
  std::error_code error;
  // The folder may have been deleted, to empty it.
  for (auto entry = make_private_folder(folder_).empty() ? fs::directory_iterator(folder_, error)
                                                         : fs::directory_iterator();
       entry != fs::directory_iterator(); entry.increment(error)) {
    const auto bytes = static_cast<int64_t>(entry->file_size(error));
    if (!error) files.push_back({entry->last_write_time(error), entry->path().filename(), bytes});
  }
  std::ranges::sort(files, std::greater(), &Found::time);

  // Scans are this far apart, which is also how far each other process can overfill the folder.
  allowance_ = std::max(needed, capacity_ / 16);
  last_scan_ = Clock::now();
  const auto abandoned = fs::file_time_type::clock::now() - std::chrono::minutes(1);
  std::set<std::string> names;
  for (int64_t total = allowance_; const auto& [time, name, bytes] : files) {
    if ((total += bytes) > capacity_ || (name.ends_with(kDraftEnding) && time < abandoned)) {
      unlink((folder_ / name).c_str());
    } else if (!name.ends_with(kDraftEnding)) {
      names.insert(name);
    }
  }
  const std::lock_guard lock(mutex_);
  for (const Job& job : jobs_) {
    if (job.contents.size > 0) names.insert(job.names.front());
  }
  names_.swap(names);
}

}  // namespace sluice
