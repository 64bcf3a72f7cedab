#include "emulation/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <new>

#include "base/numbers.h"
#include "emulation/device.h"

namespace sluice::emulation {
namespace {

constexpr size_t kAllocationAlignment = 256;

struct Allocation {
  std::unique_ptr<GuardedMemory> memory;
  Space space;
};

std::mutex mutex;
std::map<const void*, Allocation> allocations;
size_t device_bytes = 0;

}  // namespace

GuardedMemory::GuardedMemory(size_t bytes, size_t alignment) : bytes_(bytes) {
  const size_t usable = round_up(bytes, kPageBytes);
  mapped_bytes_ = usable + 2 * kPageBytes;
  void* mapping = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<char*>(mapping);
  if (mprotect(mapping_ + kPageBytes, usable, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping_, mapped_bytes_);
    throw std::bad_alloc();
  }
  data_ = mapping_ + kPageBytes + usable - round_up(bytes, alignment);
}

GuardedMemory::~GuardedMemory() { munmap(mapping_, mapped_bytes_); }

Space space_of(const void* pointer, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto after = allocations.upper_bound(pointer);
  if (after == allocations.begin()) return Space::kPageable;
  const Allocation& allocation = std::prev(after)->second;
  return allocation.memory->range().holds(pointer, bytes) ? allocation.space : Space::kPageable;
}

std::vector<Range> allocated_ranges(std::optional<Space> space) {
  const std::lock_guard lock(mutex);
  std::vector<Range> ranges;
  ranges.reserve(allocations.size());
  for (const auto& [pointer, allocation] : allocations) {
    if (!space || allocation.space == space) ranges.push_back(allocation.memory->range());
  }
  return ranges;
}

void* allocate(size_t bytes, Space space) {
  const std::lock_guard lock(mutex);
  if (space == Space::kDevice) {
    if (bytes > kDeviceBytes - device_bytes) return nullptr;
    device_bytes += bytes;
  }
  auto memory = std::make_unique<GuardedMemory>(bytes, kAllocationAlignment);
  void* pointer = std::memset(memory->data(), kPoison, round_up(bytes, kAllocationAlignment));
  allocations[pointer] = {std::move(memory), space};
  return pointer;
}

bool release(void* pointer, Space space) {
  const std::lock_guard lock(mutex);
  const auto found = allocations.find(pointer);
  if (found == allocations.end() || found->second.space != space) return false;
  if (space == Space::kDevice) device_bytes -= found->second.memory->size();
  allocations.erase(found);
  return true;
}

size_t allocated_device_bytes() {
  const std::lock_guard lock(mutex);
  return device_bytes;
}

}  // namespace sluice::emulation
