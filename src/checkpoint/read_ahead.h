#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace sluice {

// Reads ranges of files in the background, into a ring that keeps the latest of them. It bypasses
// the page cache: when memory is short, filling and reclaiming that costs more than the arithmetic.
class ReadAhead {
 public:
  static constexpr int64_t kRingBytes = 192 << 20;

  // A process has at most one, for as long as some file needs it.
  static std::shared_ptr<ReadAhead> shared();

  ReadAhead();
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead();

  // The file must be open with O_DIRECT, and the range at most a quarter of the ring.
  void start(int file, int64_t offset, int64_t bytes);
  // Waits for a range that was started. False if the ring does not have all of it.
  bool copy(int file, int64_t offset, int64_t bytes, void* out);
  // Before the file is closed.
  void forget(int file);

 private:
  struct Range {
    int file;
    int64_t offset;
    int64_t bytes;
    int64_t place;         // counts on past the ring's end
    int64_t arrived = -1;  // bytes, once the read has ended
    bool is_claimed = false;
    int copiers = 0;

    bool is_idle() const { return arrived >= 0 && copiers == 0; }
  };

  void serve();

  std::unique_ptr<std::byte, void (*)(void*)> ring_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable settled_;
  std::list<Range> ranges_;  // the oldest first
  int64_t end_ = 0;
  bool closing_ = false;
  std::vector<std::jthread> readers_;
};

}  // namespace sluice
