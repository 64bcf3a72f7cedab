// Memory handles, between threads or processes. Memory that gets one moves into a memfd.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "base/text.h"
#include "emulation/device.h"
#include "emulation/memory.h"

namespace sluice::emulation {
namespace {

struct IpcHandle {
  char* memory;
  size_t bytes;
  pid_t process;
  int file;
};

std::mutex handles_mutex;
std::multimap<const void*, IpcHandle> open_handles;

bool map_file_over(char* memory, size_t bytes, int file) {
  const size_t offset = reinterpret_cast<uintptr_t>(memory) % kPageBytes;
  return mmap(memory - offset, offset + bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
              0) != MAP_FAILED;
}

}  // namespace

bool is_open_elsewhere(const void* pointer) {
  const std::lock_guard lock(handles_mutex);
  return open_handles.contains(pointer);
}

}  // namespace sluice::emulation

namespace emulation = sluice::emulation;

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  for (const emulation::Range& range : emulation::allocated_ranges(emulation::Space::kDevice)) {
    if (range.begin != reinterpret_cast<uintptr_t>(memory)) continue;
    const emulation::IpcHandle own = {static_cast<char*>(memory), range.bytes, getpid(),
                                      memfd_create("device", MFD_CLOEXEC)};
    const auto offset = static_cast<off_t>(range.begin % emulation::kPageBytes);
    if (pwrite(own.file, memory, own.bytes, offset) != static_cast<ssize_t>(own.bytes) ||
        !emulation::map_file_over(own.memory, own.bytes, own.file))
      break;
    std::memcpy(handle, &own, sizeof(own));
    return cudaSuccess;
  }
  return emulation::fail(cudaErrorInvalidValue, "only a whole device allocation can be shared");
}

cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  emulation::IpcHandle other = {};
  std::memcpy(&other, &handle, sizeof(other));
  *memory = other.memory;
  if (other.process != getpid()) {
    // Allocations of one size lie alike in their pages.
    *memory = emulation::allocate(other.bytes, emulation::Space::kDevice);
    const int file =
        open(sluice::concat("/proc/", other.process, "/fd/", other.file).c_str(), O_RDWR);
    const bool is_mapped = emulation::map_file_over(static_cast<char*>(*memory), other.bytes, file);
    close(file);
    if (!is_mapped) return emulation::fail(cudaErrorInvalidValue, "the handle's memory is gone");
  }
  const std::lock_guard lock(emulation::handles_mutex);
  emulation::open_handles.emplace(*memory, other);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* memory) {
  const std::lock_guard lock(emulation::handles_mutex);
  if (emulation::open_handles.extract(memory).mapped().process != getpid())
    emulation::release(memory, emulation::Space::kDevice);
  return cudaSuccess;
}
