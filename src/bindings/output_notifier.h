#pragma once

#include <sys/eventfd.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/file_descriptor.h"

namespace sluice::bindings {

// Tells an event loop which streams have output, with no thread between them and without the GIL.
class OutputNotifier {
 public:
  int fileno() const { return state_->file.number(); }

  // For Engine::submit. The engine may call it after Python has dropped the notifier.
  std::function<void()> callback_for(int64_t key) const {
    return [state = state_, key] {
      const std::lock_guard lock(state->mutex);
      if (state->keys.empty()) eventfd_write(state->file.number(), 1);
      if (state->keys.empty() || state->keys.back() != key) state->keys.push_back(key);
    };
  }

  std::vector<int64_t> take() {
    const std::lock_guard lock(state_->mutex);
    eventfd_t count = 0;
    eventfd_read(fileno(), &count);
    return std::exchange(state_->keys, {});
  }

 private:
  struct State {
    FileDescriptor file{checked_call(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd")};
    std::mutex mutex;
    std::vector<int64_t> keys;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace sluice::bindings
