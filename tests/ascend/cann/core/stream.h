#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>

#include "core/graph.h"

namespace stand_in {

// While there is a graph, a stream's tasks go there. With only a group, they are its update.
struct Capture {
  std::shared_ptr<Graph> graph;
  std::shared_ptr<TaskGroup> group;
  std::vector<Task> update;
  bool is_spoilt = false;
};

// A queue that runs as late as CANN's rules allow: when something waits for it.
class Stream : public Object, public std::enable_shared_from_this<Stream> {
 public:
  static constexpr const char* kName = "stream";
  static constexpr int kNoTimeout = -1;

  // Fails unless the stream belongs to the current device.
  static std::shared_ptr<Stream> current(const void* handle);

  Stream();

  // A real device runs without being asked, so a task that involves peers also starts a little
  // later.
  void enqueue(Task task);
  // Runs them all, and throws the first fault that the stream ever met. Work outlives a timeout.
  void synchronize(int timeout_ms);
  // Runs what is left, and throws only a fault that arises in that.
  void finish();
  // Drops the queued tasks, and ends a collective that is waiting.
  void abort() { aborted_ = true; }
  // Of the stream whose task this thread is running.
  static bool is_aborted();

  Capture capture;

 private:
  // Runs the first `count` tasks ever queued. After a fault, tasks are dropped.
  void run_first(int64_t count);
  void run_soon();

  const int device_;
  std::atomic<bool> aborted_ = false;
  std::mutex running_;  // held while tasks run
  std::mutex mutex_;    // guards all below
  std::condition_variable progress_;
  std::list<Task> queue_;  // a task stays until it has finished
  int64_t finished_ = 0;
  int64_t awaited_ = 0;
  int64_t due_ = 0;  // what `run_soon` is to run, or 0
  Failure fault_{kSuccess, ""};
};

}  // namespace stand_in
