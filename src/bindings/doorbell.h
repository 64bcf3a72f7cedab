#pragma once

#include <sys/eventfd.h>

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "base/file_descriptor.h"

namespace sluice::bindings {

// Tells an event loop which streams have news, with no thread between them and no need of the GIL.
class Doorbell {
 public:
  int fileno() const { return file_.number(); }

  void ring(int64_t key) {
    const std::lock_guard lock(mutex_);
    if (keys_.empty()) eventfd_write(fileno(), 1);
    if (keys_.empty() || keys_.back() != key) keys_.push_back(key);
  }

  std::vector<int64_t> take() {
    const std::lock_guard lock(mutex_);
    eventfd_t rings = 0;
    eventfd_read(fileno(), &rings);
    return std::exchange(keys_, {});
  }

 private:
  FileDescriptor file_{checked_call(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd")};
  std::mutex mutex_;
  std::vector<int64_t> keys_;
};

}  // namespace sluice::bindings
