#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "core/machine.h"

namespace stand_in {
namespace {

constexpr Address kFirstDeviceAddress = 0x00C0'0000'0000'0000;
// Poison is written a chunk at a time, on first use, so that a large idle cache costs nothing.
constexpr int64_t kChunkBytes = 1 << 16;

struct Allocation {
  int device;
  int64_t bytes;
  char* storage;
  std::string chunk_used;  // a flag each
};

struct Heap {
  std::mutex mutex;
  Address next = kFirstDeviceAddress;
  std::map<Address, Allocation> device;
  std::map<Address, int64_t> pinned;
};

Heap& heap = *new Heap;

struct Located {
  Allocation& allocation;
  int64_t offset;
};

Located locate(Address address, int64_t bytes) {
  auto found = heap.device.upper_bound(address);
  if (is_device_address(address) && found != heap.device.begin()) {
    auto& [start, allocation] = *--found;
    if (address - start + bytes <= static_cast<Address>(allocation.bytes)) {
      if (allocation.device != current_device())
        fail(kKernelFault, "memory of device %d used on another", allocation.device);
      return {allocation, static_cast<int64_t>(address - start)};
    }
  }
  fail(kKernelFault, "%" PRId64 " bytes at %#" PRIxPTR " are not in a live device allocation",
       bytes, address);
}

int64_t bytes_in_use(int device) {
  int64_t total = 0;
  for (const auto& [start, allocation] : heap.device)
    if (allocation.device == device) total += allocation.bytes;
  return total;
}

}  // namespace

bool is_device_address(Address address) { return address >> 52 == kFirstDeviceAddress >> 52; }

void* allocate_device(int64_t bytes) {
  const int device = current_device();
  const std::lock_guard lock(heap.mutex);
  const int64_t chunks = bytes / kChunkBytes + 1;
  void* storage = MAP_FAILED;
  if (bytes <= device_memory_bytes() - bytes_in_use(device)) {
    storage = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  if (storage == MAP_FAILED) fail(kRuntimeOutOfMemory, "no room for %" PRId64 " bytes", bytes);
  const Address address = heap.next;
  heap.next += (chunks + 1) * kChunkBytes;
  heap.device[address] = {device, bytes, static_cast<char*>(storage), std::string(chunks, 0)};
  log_event("live.memory");
  return reinterpret_cast<void*>(address);
}

void free_device(const void* pointer) {
  const std::lock_guard lock(heap.mutex);
  const auto node = heap.device.extract(address_of(pointer));
  if (!node) fail(kRuntimeInvalidParameter, "%p is not a live device allocation", pointer);
  munmap(node.mapped().storage, node.mapped().bytes);
  log_event("live.memory", -1);
}

int64_t device_bytes_in_use() {
  const std::lock_guard lock(heap.mutex);
  return bytes_in_use(current_device());
}

int move_to_file(Address address, int64_t bytes) {
  char* storage = device_bytes(address, bytes);
  const std::lock_guard lock(heap.mutex);
  if (locate(address, bytes).allocation.bytes != bytes)
    fail(kAclInvalidParameter, "only a whole allocation can be shared");
  const int file = memfd_create("ipc", MFD_CLOEXEC);
  if (write(file, storage, bytes) != bytes ||
      mmap(storage, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
    fail(kRuntimeOutOfMemory, "%s", std::strerror(errno));
  return file;
}

void* map_file(int file, int64_t bytes) {
  void* pointer = allocate_device(bytes);
  const std::lock_guard lock(heap.mutex);
  Allocation& allocation = locate(address_of(pointer), bytes).allocation;
  std::ranges::fill(allocation.chunk_used, true);
  if (mmap(allocation.storage, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) ==
      MAP_FAILED)
    fail(kRuntimeOutOfMemory, "%s", std::strerror(errno));
  return pointer;
}

void check_device_range(Address address, int64_t bytes) {
  const std::lock_guard lock(heap.mutex);
  if (bytes > 0) locate(address, bytes);
}

char* device_bytes(Address address, int64_t bytes) {
  static char nothing;
  if (bytes == 0) return &nothing;
  const std::lock_guard lock(heap.mutex);
  const auto [allocation, offset] = locate(address, bytes);
  for (int64_t chunk = offset / kChunkBytes; chunk * kChunkBytes < offset + bytes; ++chunk) {
    if (allocation.chunk_used[chunk]) continue;
    allocation.chunk_used[chunk] = true;
    const int64_t start = chunk * kChunkBytes;
    std::memset(allocation.storage + start, kPoison,
                std::min(kChunkBytes, allocation.bytes - start));
  }
  return allocation.storage + offset;
}

void poison(Address address, int64_t bytes) {
  if (bytes == 0) return;
  const std::lock_guard lock(heap.mutex);
  const auto [allocation, offset] = locate(address, bytes);
  for (int64_t chunk = offset / kChunkBytes; chunk * kChunkBytes < offset + bytes; ++chunk) {
    if (!allocation.chunk_used[chunk]) continue;
    const int64_t start = std::max(offset, chunk * kChunkBytes);
    const int64_t end = std::min(offset + bytes, (chunk + 1) * kChunkBytes);
    std::memset(allocation.storage + start, kPoison, end - start);
  }
}

void* allocate_pinned(int64_t bytes) {
  void* pointer = nullptr;
  if (posix_memalign(&pointer, 64, bytes) != 0)
    fail(kRuntimeOutOfMemory, "no room for %" PRId64 " pinned bytes", bytes);
  std::memset(pointer, kPoison, bytes);
  const std::lock_guard lock(heap.mutex);
  heap.pinned[address_of(pointer)] = bytes;
  log_event("live.host_memory");
  return pointer;
}

void free_pinned(void* pointer) {
  const std::lock_guard lock(heap.mutex);
  if (heap.pinned.erase(address_of(pointer)) == 0)
    fail(kRuntimeInvalidParameter, "%p is not a live pinned allocation", pointer);
  std::free(pointer);
  log_event("live.host_memory", -1);
}

bool is_pinned(const void* pointer, int64_t bytes) {
  const std::lock_guard lock(heap.mutex);
  auto found = heap.pinned.upper_bound(address_of(pointer));
  if (found == heap.pinned.begin()) return false;
  const auto& [start, size] = *--found;
  return address_of(pointer) + bytes <= start + size;
}

}  // namespace stand_in
