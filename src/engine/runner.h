#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/step_loop.h"

namespace sluice {

// A sequence, and the part of its progress that other threads may see.
struct Ticket {
  Ticket(std::unique_ptr<Sequence> owned, std::function<void()> listener)
      : sequence(std::move(owned)),
        on_news(std::move(listener)),
        output(sequence->tokens.data() + sequence->prompt_length),
        output_logprobs(sequence->output_logprobs.entries.data()),
        wants_mask(sequence->awaits_mask()) {}

  const std::unique_ptr<Sequence> sequence;
  const std::function<void()> on_news;
  // Stable, since they never outgrow their reservations.
  const Token* const output;
  const TokenLogprob* const output_logprobs;

  // Guarded by `Mailbox::mutex`.
  int published = 0;  // tokens of `output`
  bool wants_mask;
  FinishReason finish_reason = FinishReason::kNone;
  const char* error = "";
};

// Where the stepping thread and its callers meet. Streams keep it alive after the engine is gone.
struct Mailbox {
  using Clock = std::chrono::steady_clock;

  // Wakes the stepping thread, which has something new to look at. Call it with the mutex held.
  void nudge() {
    nudged = true;
    work_arrived.notify_one();
  }

  std::mutex mutex;
  std::condition_variable work_arrived;
  std::condition_variable progressed;
  bool nudged = false;
  std::vector<std::shared_ptr<Ticket>> arrivals;
  bool wants_load = false;
  std::vector<std::vector<int64_t>> expert_load;  // the answer to that
  bool closing = false;
  std::string failure;  // what stopped the device for good, if anything has
  EngineStats stats;
  std::optional<Clock::time_point> busy_since;
};

// The thread that drives a StepLoop. It sleeps while there is nothing to do.
class Runner {
 public:
  // `most_requests` bounds those that run and wait.
  Runner(StepLoop& loop, std::optional<int64_t> most_requests)
      : loop_(loop), most_requests_(most_requests) {
    mailbox_->stats = loop.stats();
    thread_ = std::thread([this] { serve(); });
  }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  void submit(std::span<const std::shared_ptr<Ticket>> tickets);
  // As it stands between two steps.
  std::vector<std::vector<int64_t>> expert_load();
  EngineStats stats() const;
  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void serve();
  // Publishes progress and takes new work. If the loop is stuck, it waits for some. False when
  // closing.
  bool exchange(bool is_stuck);
  void publish();
  void await_masks(Lock& lock, Mailbox::Clock::duration last_step);
  void answer_for_load(Lock& lock);
  void end_all();

  StepLoop& loop_;
  std::optional<int64_t> most_requests_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::vector<std::shared_ptr<Ticket>> live_;   // guarded by the mailbox's mutex
  std::vector<const Ticket*> asked_for_masks_;  // by the latest `publish`
  std::thread thread_;
};

}  // namespace sluice
