#include "backend/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargestArenaStep = size_t{1} << 30;

}  // namespace

Block::Block(size_t bytes) : size_(bytes) {
  const size_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  const size_t rounded = round_up(std::max<size_t>(bytes, 1), alignment);
  memory_.reset(std::aligned_alloc(alignment, rounded));
  if (!memory_) {
    throw DeviceError(
        concat("out of memory: cannot allocate ", format_bytes(static_cast<int64_t>(bytes))));
  }
  if (alignment == kHugePage) madvise(memory_.get(), rounded, MADV_HUGEPAGE);
}

void Block::reserve(size_t bytes) {
  if (bytes > size_) *this = Block(bytes);
}

std::byte* Arena::allocate(size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (blocks_.empty() || used_ + bytes > blocks_.back().size()) {
    const size_t step = blocks_.empty() ? kHugePage : 2 * blocks_.back().size();
    blocks_.emplace_back(std::max(bytes, std::min(step, kLargestArenaStep)));
    used_ = 0;
  }
  return blocks_.back().data() + std::exchange(used_, used_ + bytes);
}

}  // namespace sluice::cpu
