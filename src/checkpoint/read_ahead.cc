#include "checkpoint/read_ahead.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/numbers.h"

namespace sluice {
namespace {

constexpr int64_t kSectorBytes = 4096;
constexpr size_t kRingAlignment = 2 << 20;  // a huge page, which is quick to pin for a read
constexpr int kReaders = 6;

}  // namespace

std::shared_ptr<ReadAhead> ReadAhead::shared() {
  static std::mutex mutex;
  static std::weak_ptr<ReadAhead> latest;
  const std::lock_guard lock(mutex);
  std::shared_ptr<ReadAhead> found = latest.lock();
  if (!found) latest = found = std::make_shared<ReadAhead>();
  return found;
}

ReadAhead::ReadAhead()
    : ring_(static_cast<std::byte*>(std::aligned_alloc(kRingAlignment, kRingBytes)), std::free) {
  if (!ring_) throw std::bad_alloc();
  madvise(ring_.get(), kRingBytes, MADV_HUGEPAGE);
  for (int reader = 0; reader < kReaders; ++reader) readers_.emplace_back([this] { serve(); });
}

ReadAhead::~ReadAhead() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  started_.notify_all();
}

void ReadAhead::start(int file, int64_t offset, int64_t bytes) {
  const int64_t first = offset / kSectorBytes * kSectorBytes;
  const int64_t size = round_up(offset + bytes, kSectorBytes) - first;
  std::unique_lock lock(mutex_);
  int64_t place = 0;
  settled_.wait(lock, [&] {
    place = end_ % kRingBytes + size > kRingBytes ? round_up(end_, kRingBytes) : end_;
    while (!ranges_.empty() && ranges_.front().place + kRingBytes < place + size) {
      if (!ranges_.front().is_idle()) return false;
      ranges_.pop_front();
    }
    return true;
  });
  ranges_.push_back({file, first, size, place});
  end_ = place + size;
  started_.notify_one();
}

void ReadAhead::serve() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    const auto range = std::ranges::find(ranges_, false, &Range::is_claimed);
    if (range == ranges_.end()) {
      started_.wait(lock);
      continue;
    }
    range->is_claimed = true;
    lock.unlock();
    const int64_t got =
        pread(range->file, ring_.get() + range->place % kRingBytes, range->bytes, range->offset);
    lock.lock();
    range->arrived = std::max<int64_t>(got, 0);
    settled_.notify_all();
  }
}

bool ReadAhead::copy(int file, int64_t offset, int64_t bytes, void* out) {
  std::unique_lock lock(mutex_);
  const auto found = std::find_if(ranges_.rbegin(), ranges_.rend(), [&](const Range& range) {
    return range.file == file && range.offset <= offset &&
           offset + bytes <= range.offset + range.bytes;
  });
  if (found == ranges_.rend()) return false;
  Range& range = *found;
  ++range.copiers;
  settled_.wait(lock, [&] { return range.arrived >= 0; });
  const bool is_whole = offset + bytes <= range.offset + range.arrived;
  lock.unlock();
  if (is_whole)
    std::memcpy(out, ring_.get() + range.place % kRingBytes + (offset - range.offset), bytes);
  lock.lock();
  if (--range.copiers == 0) settled_.notify_all();
  return is_whole;
}

void ReadAhead::forget(int file) {
  std::unique_lock lock(mutex_);
  settled_.wait(lock, [&] {
    return std::ranges::all_of(
        ranges_, [&](const Range& range) { return range.file != file || range.is_idle(); });
  });
  ranges_.remove_if([&](const Range& range) { return range.file == file; });
}

}  // namespace sluice
