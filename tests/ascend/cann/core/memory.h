#pragma once

#include <cstdint>

// A device address is no address of the host, and is never given out twice. Memory that nothing has
// written holds kPoison: NaN as a float, -1 as an integer.
namespace stand_in {

using Address = uintptr_t;

constexpr int kPoison = 0xFF;

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
bool is_device_address(Address address);

void* allocate_device(int64_t bytes);
void free_device(const void* pointer);
int64_t device_bytes_in_use();

// Keeps a whole allocation in a new file from now on, and returns its descriptor.
int move_to_file(Address address, int64_t bytes);
// Such a file, as an allocation of the current device.
void* map_file(int file, int64_t bytes);

// These three fail unless the range lies in one live allocation of the current device.
void check_device_range(Address address, int64_t bytes);
char* device_bytes(Address address, int64_t bytes);
void poison(Address address, int64_t bytes);

void* allocate_pinned(int64_t bytes);
void free_pinned(void* pointer);
bool is_pinned(const void* pointer, int64_t bytes);

}  // namespace stand_in
