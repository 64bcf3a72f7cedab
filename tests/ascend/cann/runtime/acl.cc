// Devices, memory and streams.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>

#include "core/machine.h"
#include "core/memory.h"
#include "core/stream.h"

#define EXPECT_ARGUMENT(...) STAND_IN_EXPECT(kAclInvalidParameter, "expected", __VA_ARGS__)

namespace stand_in {
namespace {

enum CopyKind { kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3 };

struct Context : Object {
  static constexpr const char* kName = "context";
  int device = current_device();
};

struct OpenDevice {
  void* context = nullptr;
  int users = 0;
};

std::atomic<bool> initialised = false;
std::mutex devices_mutex;
auto& open_devices = *new std::map<int, OpenDevice>;

int64_t device_property(int attribute) {
  const bool a5 = chip() == Chip::kA5;
  switch (attribute) {
    case 101:
    case 102:
      return cube_cores();
    case 201:
      return 2 * cube_cores();
    case 204:  // local memory of a vector core
      return (a5 ? 248 : 192) * 1024;
    case 301:
      return device_memory_bytes();
    case 302:  // L2
      return (a5 ? 128 : 192) * kMebibyte;
    case 601:  // architecture
      return a5 ? 3510 : 2201;
    default:
      fail(kRuntimeInvalidParameter, "attribute %d is not modelled", attribute);
  }
}

void check_copy(const void* to, size_t room, const void* from, size_t bytes, int kind) {
  EXPECT_ARGUMENT(to != nullptr && from != nullptr && bytes <= room);
  EXPECT_ARGUMENT(kind == kHostToDevice || kind == kDeviceToHost || kind == kDeviceToDevice);
  EXPECT_ARGUMENT(is_device_address(address_of(to)) == (kind != kDeviceToHost));
  EXPECT_ARGUMENT(is_device_address(address_of(from)) == (kind != kHostToDevice));
}

void copy_now(void* to, const void* from, size_t bytes, int kind) {
  const Address target = address_of(to);
  const Address source = address_of(from);
  if (target < source + bytes && source < target + bytes)
    fail(kKernelFault, "the two sides of a copy overlap");
  std::memcpy(kind == kDeviceToHost ? to : device_bytes(target, bytes),
              kind == kHostToDevice ? from : device_bytes(source, bytes), bytes);
}

}  // namespace

CANN_API Status aclInit(const char*) {
  return entry(__func__, kAclInvalidParameter, [] {
    if (initialised.exchange(true)) fail(kAclInitialisedTwice, "it was called before");
  });
}

CANN_API const char* aclGetRecentErrMsg() { return take_recent_error(); }

CANN_API Status aclsysGetVersionStr(char* package, char* version) {
  return entry(__func__, kAclInvalidParameter, [&] {
    EXPECT_ARGUMENT(std::strcmp(package, "runtime") == 0 && version != nullptr);
    std::snprintf(version, 128, "%s-stand-in", is_release_9_2() ? "9.2" : "9.1");
  });
}

CANN_API const char* aclrtGetSocName() { return asked_to_fail(__func__) ? nullptr : soc_name(); }

CANN_API Status aclrtGetDeviceCount(uint32_t* count) {
  return entry(__func__, kRuntimeNoDevice, [&] {
    EXPECT_ARGUMENT(count != nullptr);
    *count = visible_devices().size();
    if (*count == 0) fail(kRuntimeNoDevice, "no device is visible");
  });
}

CANN_API Status aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t* value) {
  return entry(__func__, kRuntimeUnsupported, [&] {
    EXPECT_ARGUMENT(value != nullptr);
    physical_device(device);
    *value = device_property(attribute);
  });
}

CANN_API Status aclrtSetDevice(int32_t device) {
  return entry(__func__, kRuntimeInvalidDevice, [&] {
    if (!initialised) fail(kAclUninitialised, "aclInit comes first");
    thread_device() = physical_device(device);
    const std::lock_guard lock(devices_mutex);
    OpenDevice& open = open_devices[thread_device()];
    if (open.users++ == 0) open.context = issue("device", std::make_shared<Context>());
  });
}

CANN_API Status aclrtResetDevice(int32_t device) {
  return entry(__func__, kRuntimeInvalidDevice, [&] {
    const int physical = physical_device(device);
    const std::lock_guard lock(devices_mutex);
    OpenDevice& open = open_devices[physical];
    if (open.users == 0) fail(kRuntimeNoContext, "device %d is not set", device);
    if (--open.users > 0) return;
    retire(open.context);
    if (thread_device() == physical) thread_device() = kNoDevice;
  });
}

CANN_API Status aclrtGetCurrentContext(void** context) {
  return entry(__func__, kRuntimeNoContext, [&] {
    EXPECT_ARGUMENT(context != nullptr);
    const std::lock_guard lock(devices_mutex);
    *context = open_devices[current_device()].context;
  });
}

CANN_API Status aclrtSetCurrentContext(void* context) {
  return entry(__func__, kRuntimeNoContext,
               [&] { thread_device() = look_up<Context>(context, kRuntimeNoContext)->device; });
}

CANN_API Status aclrtGetMemInfo(int attribute, size_t* free, size_t* total) {
  return entry(__func__, kRuntimeUnsupported, [&] {
    constexpr int kHighBandwidthMemory = 1;
    EXPECT_ARGUMENT(attribute == kHighBandwidthMemory && free != nullptr && total != nullptr);
    *total = device_memory_bytes();
    *free = *total - device_bytes_in_use();
  });
}

CANN_API Status aclrtCreateStream(void** stream) {
  return entry(__func__, kRuntimeOutOfMemory, [&] {
    EXPECT_ARGUMENT(stream != nullptr);
    *stream = issue(Stream::kName, std::make_shared<Stream>());
  });
}

CANN_API Status aclrtDestroyStream(void* stream) {
  return entry(__func__, kRuntimeInvalidParameter, [&] {
    const auto doomed = Stream::current(stream);
    retire(stream);
    doomed->finish();
  });
}

CANN_API Status aclrtStreamAbort(void* stream) {
  return entry(__func__, kRuntimeInvalidParameter, [&] { Stream::current(stream)->abort(); });
}

CANN_API Status aclrtSynchronizeStreamWithTimeout(void* stream, int32_t timeout_ms) {
  return entry(__func__, kKernelFault, [&] {
    EXPECT_ARGUMENT(timeout_ms > 0 || timeout_ms == Stream::kNoTimeout);
    Stream::current(stream)->synchronize(timeout_ms);
  });
}

CANN_API Status aclrtMalloc(void** pointer, size_t bytes, int) {
  return entry(__func__, kRuntimeOutOfMemory, [&] {
    EXPECT_ARGUMENT(pointer != nullptr && bytes > 0 && bytes <= INT64_MAX);
    *pointer = allocate_device(bytes);
  });
}

CANN_API Status aclrtFree(void* pointer) {
  return entry(__func__, kRuntimeInvalidParameter, [&] { free_device(pointer); });
}

CANN_API Status aclrtMallocHost(void** pointer, size_t bytes) {
  return entry(__func__, kRuntimeOutOfMemory, [&] {
    EXPECT_ARGUMENT(pointer != nullptr && bytes > 0);
    current_device();
    *pointer = allocate_pinned(bytes);
  });
}

CANN_API Status aclrtFreeHost(void* pointer) {
  return entry(__func__, kRuntimeInvalidParameter, [&] { free_pinned(pointer); });
}

// It does not wait for any stream.
CANN_API Status aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  return entry(__func__, kRuntimeInvalidParameter, [&] {
    check_copy(to, room, from, bytes, kind);
    copy_now(to, from, bytes, kind);
  });
}

CANN_API Status aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int kind,
                                 void* stream) {
  return entry(__func__, kRuntimeInvalidParameter, [&] {
    check_copy(to, room, from, bytes, kind);
    const void* host = kind == kDeviceToHost ? to : from;
    const bool pinned = is_pinned(host, bytes);
    const auto queue = Stream::current(stream);
    const bool is_aligned = (address_of(to) | address_of(from)) % 64 == 0;
    EXPECT_ARGUMENT(is_aligned);
    EXPECT_ARGUMENT(!queue->capture.group);  // a group holds only kernels
    const auto copy = [=] {
      if (pinned && !is_pinned(host, bytes)) fail(kKernelFault, "its pinned memory was freed");
      copy_now(to, from, bytes, kind);
    };
    queue->enqueue({"aclrtMemcpyAsync", copy});
    // With ordinary host memory the call returns only when the copy is done.
    if (kind != kDeviceToDevice && !pinned) queue->synchronize(Stream::kNoTimeout);
  });
}

CANN_API Status aclrtMemsetAsync(void* to, size_t room, int32_t value, size_t bytes, void* stream) {
  return entry(__func__, kRuntimeInvalidParameter, [&] {
    EXPECT_ARGUMENT(to != nullptr && bytes <= room);
    const auto set = [=] { std::memset(device_bytes(address_of(to), bytes), value, bytes); };
    Stream::current(stream)->enqueue({"aclrtMemsetAsync", set});
  });
}

}  // namespace stand_in
