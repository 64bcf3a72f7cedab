#include "executor/stall_watchdog.h"

#include <ctime>
#include <memory>
#include <utility>

#include "base/progress.h"
#include "base/text.h"

namespace sluice {
namespace {

constexpr std::chrono::milliseconds kLookInterval(100);

// The threads that only watch use far less than a hundredth of a core.
bool has_slept(std::clock_t cpu_time_before, std::chrono::duration<double> elapsed) {
  const double used = static_cast<double>(std::clock() - cpu_time_before) / CLOCKS_PER_SEC;
  return used < elapsed.count() / 100;
}

class ProgressRowSource : public RowSource {
 public:
  explicit ProgressRowSource(std::shared_ptr<const RowSource> rows) : rows_(std::move(rows)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    rows_->read(first_row, count, values, scales);
    note_progress();
  }
  void prefetch(int64_t first_row, int count) const override { rows_->prefetch(first_row, count); }

 private:
  std::shared_ptr<const RowSource> rows_;
};

}  // namespace

StallDeadlines step_deadlines(const Device& device) {
  if (device.profile.uses_host_memory) return {kRankDeadline, std::chrono::seconds(60)};
  // The host sees nothing of a queued step until it ends.
  return {std::chrono::minutes(5), std::chrono::minutes(5)};
}

StallWatchdog::~StallWatchdog() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  closed_.notify_one();
  thread_.join();
}

void StallWatchdog::set_deadlines(StallDeadlines deadlines) {
  const std::lock_guard lock(mutex_);
  deadlines_ = deadlines;
  note_progress();
}

void StallWatchdog::watch() {
  // Counted in this thread's own looks, so that stopping and resuming the process is harmless.
  std::chrono::milliseconds stalled(0);
  std::clock_t cpu_time = std::clock();
  std::unique_lock lock(mutex_);
  while (!closed_.wait_for(lock, kLookInterval, [&] { return closing_; })) {
    if (take_progress()) {
      stalled = {};
      cpu_time = std::clock();
      continue;
    }
    stalled += kLookInterval;
    const auto deadline = has_slept(cpu_time, stalled) ? deadlines_.asleep : deadlines_.busy;
    if (stalled < deadline * 9 / 10) continue;  // the rest is for late looks, and for the report
    return transport_.fail(concat("it is stuck, and has made no progress for ",
                                  std::chrono::duration<double>(stalled).count(), " s"));
  }
}

void note_progress_on_reads(Checkpoint& checkpoint) {
  const auto wrap = [](Weight& weight) {
    weight.source = std::make_shared<ProgressRowSource>(std::move(weight.source));
  };
  checkpoint.weights.update_each(wrap);
  if (checkpoint.draft) checkpoint.draft->update_each(wrap);
}

}  // namespace sluice
