#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

// Throws DeviceError if a system call's `result` is negative. `doing` is a phrase.
template <typename T>
T checked_call(T result, const char* doing) {
  if (result >= 0) return result;
  throw DeviceError(concat("cannot ", doing, ": ", std::generic_category().message(errno)));
}

class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

 private:
  int number_;
};

}  // namespace sluice
