#include "core/status.h"

#include <fcntl.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "core/machine.h"

namespace stand_in {
namespace {

constexpr size_t kLongestText = 1024;

thread_local std::string recent_error;
thread_local std::string taken_error;

std::string format_list(const char* format, va_list arguments) {
  char buffer[kLongestText];
  std::vsnprintf(buffer, sizeof buffer, format, arguments);
  return buffer;
}

}  // namespace

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string result = format_list(format, arguments);
  va_end(arguments);
  return result;
}

void fail(Status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string message = format_list(format, arguments);
  va_end(arguments);
  throw Failure{status, std::move(message)};
}

Status entry(const char* function, Status injected, const std::function<void()>& body) {
  try {
    fail_if_asked(function, injected);
    body();
    return kSuccess;
  } catch (const Failure& failure) {
    recent_error = text("stand-in: %s: ", function) + failure.message;
    const bool routine = failure.status == kStreamTimeout || failure.status == kAclInitialisedTwice;
    if (!routine) log_event("error");
    return failure.status;
  }
}

const char* take_recent_error() {
  taken_error = recent_error;
  recent_error.clear();
  return taken_error.empty() ? nullptr : taken_error.c_str();
}

void log_event(const std::string& event, int64_t amount) {
  const char* path = std::getenv("CANN_STAND_IN_LOG");
  if (path == nullptr) return;
  // One write to a file opened for appending is never mixed with another process's.
  const int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (dprintf(file, "%d %d %s %" PRId64 "\n", getpid(), thread_device(), event.c_str(), amount) <
      0) {
    std::perror(path);
    std::abort();
  }
  close(file);
}

}  // namespace stand_in
