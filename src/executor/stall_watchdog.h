#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "checkpoint/checkpoint.h"
#include "comm/transport.h"
#include "spec/device.h"

namespace sluice {

// The time within which a rank that notes no progress is reported.
struct StallDeadlines {
  std::chrono::milliseconds asleep;  // if it uses no CPU time either
  std::chrono::milliseconds busy;
};

// A read from a network's disk may sleep for long.
inline constexpr StallDeadlines kLoadDeadlines = {std::chrono::seconds(60),
                                                  std::chrono::seconds(60)};

StallDeadlines step_deadlines(const Device& device);

// A thread that fails the group if this process stops noting progress. Heartbeats cannot show that,
// since their thread outlives a deadlock in the others. A process has one at a time.
class StallWatchdog {
 public:
  StallWatchdog(Transport& transport, StallDeadlines deadlines)
      : transport_(transport), deadlines_(deadlines), thread_([this] { watch(); }) {}
  StallWatchdog(const StallWatchdog&) = delete;
  StallWatchdog& operator=(const StallWatchdog&) = delete;
  ~StallWatchdog();

  void set_deadlines(StallDeadlines deadlines);

 private:
  void watch();

  Transport& transport_;
  std::mutex mutex_;
  StallDeadlines deadlines_;
  std::condition_variable closed_;
  bool closing_ = false;
  std::thread thread_;
};

// Makes each read of a weight note progress, whichever back end loads it.
void note_progress_on_reads(Checkpoint& checkpoint);

}  // namespace sluice
