#include "core/stream.h"

#include <thread>
#include <utility>

#include "core/machine.h"

namespace stand_in {
namespace {

thread_local const Stream* running_stream = nullptr;

}  // namespace

bool Stream::is_aborted() { return running_stream != nullptr && running_stream->aborted_; }

std::shared_ptr<Stream> Stream::current(const void* handle) {
  auto stream = look_up<Stream>(handle, kRuntimeInvalidParameter);
  if (stream->device_ != current_device())
    fail(kRuntimeForeignStream, "the stream belongs to device %d", stream->device_);
  return stream;
}

Stream::Stream() : device_(current_device()) {}

void Stream::enqueue(Task task) {
  if (capture.graph) return capture.graph->tasks.push_back(std::move(task));
  if (capture.group) return capture.update.push_back(std::move(task));
  log_event(task.name);
  log_event("launch");
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::move(task));
  if (queue_.back().involves_peers && std::exchange(due_, finished_ + std::ssize(queue_)) == 0)
    std::thread([self = shared_from_this()] { self->run_soon(); }).detach();
}

void Stream::run_soon() {
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::unique_lock lock(mutex_);
  const int64_t count = std::exchange(due_, 0);
  lock.unlock();
  run_first(count);
}

void Stream::run_first(int64_t count) {
  thread_device() = device_;
  running_stream = this;
  const std::lock_guard running(running_);
  std::unique_lock lock(mutex_);
  while (finished_ < count && !queue_.empty()) {
    const Task& task = queue_.front();
    Failure outcome = fault_;
    lock.unlock();
    try {
      if (outcome.status == kSuccess && !aborted_) {
        fail_if_asked(task.name + ":run", kKernelFault);
        task.run();
      }
    } catch (const Failure& failure) {
      outcome = {failure.status, task.name + ", queued earlier: " + failure.message};
    }
    lock.lock();
    fault_ = outcome;
    queue_.pop_front();
    ++finished_;
  }
  progress_.notify_all();
}

void Stream::synchronize(int timeout_ms) {
  capture.is_spoilt = capture.graph != nullptr;
  if (capture.graph || capture.group)
    fail(kRuntimeCaptured, "a captured stream cannot be waited for");
  std::unique_lock lock(mutex_);
  const int64_t count = finished_ + std::ssize(queue_);
  if (count > std::max(finished_, awaited_)) {
    awaited_ = count;
    std::thread([self = shared_from_this(), count] { self->run_first(count); }).detach();
  }
  const auto done = [&] { return finished_ >= count; };
  if (timeout_ms == kNoTimeout) {
    progress_.wait(lock, done);
  } else if (!progress_.wait_for(lock, std::chrono::milliseconds(timeout_ms), done)) {
    fail(kStreamTimeout, "%s has not finished in %d ms", queue_.front().name.c_str(), timeout_ms);
  }
  log_event("synchronize");
  if (fault_.status != kSuccess) throw Failure(fault_);
}

void Stream::finish() {
  std::unique_lock lock(mutex_);
  const bool work_left = !queue_.empty() && fault_.status == kSuccess;
  lock.unlock();
  if (work_left) synchronize(kNoTimeout);
}

}  // namespace stand_in
