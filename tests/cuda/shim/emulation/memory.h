#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace sluice::emulation {

inline constexpr size_t kPageBytes = 4096;

struct Range {
  uintptr_t begin = 0;
  size_t bytes = 0;

  bool holds(const void* pointer, size_t count) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - begin;
    return offset <= bytes && count <= bytes - offset;
  }
};

// Bytes that end at a page which faults when touched, or as near to it as `alignment` allows.
// Another such page lies before them.
class GuardedMemory {
 public:
  GuardedMemory(size_t bytes, size_t alignment);
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

  char* data() const { return data_; }
  size_t size() const { return bytes_; }
  Range range() const { return {reinterpret_cast<uintptr_t>(data_), bytes_}; }

 private:
  size_t bytes_;
  size_t mapped_bytes_;
  char* mapping_;
  char* data_;
};

enum class Space { kPageable, kPinned, kDevice };

// Bytes that no one allocation holds whole count as pageable.
Space space_of(const void* pointer, size_t bytes);

// All that a kernel may address, or those of one space, in ascending order.
std::vector<Range> allocated_ranges(std::optional<Space> space = {});

// Poisoned bytes, or null if the device is full.
void* allocate(size_t bytes, Space space);
// False if `allocate` did not give this pointer for this space.
bool release(void* pointer, Space space);
size_t allocated_device_bytes();

// Whether cudaIpcOpenMemHandle has given this pointer more often than it has been closed.
bool is_open_elsewhere(const void* pointer);

}  // namespace sluice::emulation
