#pragma once

#include <memory>

#include "core/status.h"

// A handle is a number that is never issued twice, so a stale one is always noticed.
namespace stand_in {

struct Object {
  virtual ~Object() = default;
};

// Logs `live.<kind>`, as does `retire`.
void* issue(const char* kind, std::shared_ptr<Object> object);
void retire(const void* handle);
// Null if the handle is not live.
std::shared_ptr<Object> find_object(const void* handle);

template <typename T>
std::shared_ptr<T> look_up(const void* handle, Status otherwise) {
  auto object = std::dynamic_pointer_cast<T>(find_object(handle));
  if (!object) fail(otherwise, "%p is not a live %s", handle, T::kName);
  return object;
}

}  // namespace stand_in
