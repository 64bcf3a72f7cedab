#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "core/handles.h"

namespace stand_in {

// A queue that runs as late as CANN's rules allow: when something waits for it.
class Stream : public Object, public std::enable_shared_from_this<Stream> {
 public:
  static constexpr const char* kName = "stream";
  static constexpr int kNoTimeout = -1;

  // Fails unless the stream belongs to the current device.
  static std::shared_ptr<Stream> current(const void* handle);

  Stream();

  // Returns the number of tasks queued so far.
  int64_t enqueue(std::string name, std::function<void()> task);
  // Runs the first `count` tasks ever queued. After a fault, tasks are dropped.
  void run_first(int64_t count);
  // Runs them all, and throws the first fault that the stream ever met. Work outlives a timeout.
  void synchronize(int timeout_ms);
  // Runs what is left, and throws only a fault that arises in that.
  void finish();

 private:
  struct Task {
    std::string name;
    std::function<void()> run;
  };

  const int device_;
  std::mutex running_;  // held while tasks run
  std::mutex mutex_;    // guards all below
  std::condition_variable progress_;
  std::list<Task> queue_;  // a task stays until it has finished
  int64_t finished_ = 0;
  int64_t awaited_ = 0;
  Failure fault_{kSuccess, ""};
};

}  // namespace stand_in
