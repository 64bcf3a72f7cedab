#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"

namespace sluice {

// A folder of entries with checksums, which a thread of its own writes and keeps within a size.
// Other processes may use the folder too, and any entry may be lost or damaged at any time.
class DiskStore {
 public:
  struct Contents {
    explicit Contents(size_t bytes)
        : data(std::make_unique_for_overwrite<std::byte[]>(bytes)), size(bytes) {}
    std::span<std::byte> bytes() const { return {data.get(), size}; }

    std::unique_ptr<std::byte[]> data;
    size_t size;
  };

  // Throws PlanError unless it can have a private folder in `parent`.
  DiskStore(const std::filesystem::path& parent, int64_t capacity);
  DiskStore(const DiskStore&) = delete;
  DiskStore& operator=(const DiskStore&) = delete;
  // Writes what is queued.
  ~DiskStore();

  int64_t capacity() const { return capacity_; }

  // These two answer from memory, and include what is queued.
  bool contains(const std::string& name) const;
  std::vector<std::string> names_starting(const std::string& prefix) const;

  // False unless the entry is whole and of just this size.
  bool read(const std::string& name, std::span<std::byte> out) const;
  void remove(std::span<const std::string> names);

  // Whether the queue is short enough for another write, which it may wait a moment for.
  bool has_room(bool waits);
  void write(const std::string& name, Contents contents);
  // Makes these the last to be evicted, and the earlier ones the very last.
  void touch(std::vector<std::string> names);

 private:
  // Writes one entry if it has contents, or else touches them all.
  struct Job {
    std::vector<std::string> names;
    Contents contents{0};
  };

  void enqueue(Job job);
  void serve();
  void run(const Job& job);
  // Reads the folder anew, and evicts until `needed` more bytes fit.
  void scan(int64_t needed);

  std::filesystem::path folder_;
  int64_t capacity_;

  // The writing thread's own.
  int64_t allowance_ = 0;  // bytes that it may write before the next scan
  Clock::time_point last_scan_;
  bool has_warned_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::set<std::string> names_;
  std::deque<Job> jobs_;  // the first may be running
  size_t queued_bytes_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace sluice
