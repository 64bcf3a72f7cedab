#include "core/handles.h"

#include <map>
#include <mutex>

namespace stand_in {
namespace {

struct Issued {
  const char* kind;
  std::shared_ptr<Object> object;
};

struct HandleTable {
  std::mutex mutex;
  uintptr_t last = 0x00A0'0000'0000'0000;  // no address of the host
  std::map<const void*, Issued> live;
};

// Never destroyed, since a program's own destructors may run later.
HandleTable& handle_table = *new HandleTable;

}  // namespace

void* issue(const char* kind, std::shared_ptr<Object> object) {
  log_event(text("live.%s", kind));
  const std::lock_guard lock(handle_table.mutex);
  void* handle = reinterpret_cast<void*>(handle_table.last += 16);
  handle_table.live[handle] = {kind, std::move(object)};
  return handle;
}

void retire(const void* handle) {
  std::unique_lock lock(handle_table.mutex);
  const auto node = handle_table.live.extract(handle);
  lock.unlock();
  if (node) log_event(text("live.%s", node.mapped().kind), -1);
}

std::shared_ptr<Object> find_object(const void* handle) {
  const std::lock_guard lock(handle_table.mutex);
  const auto found = handle_table.live.find(handle);
  return found == handle_table.live.end() ? nullptr : found->second.object;
}

}  // namespace stand_in
