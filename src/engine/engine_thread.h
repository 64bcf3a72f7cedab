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

#include "engine/recovery.h"

namespace sluice {

// A sequence, and the part of its progress that other threads may see.
struct RequestState {
  RequestState(std::unique_ptr<Sequence> owned, std::function<void()> listener)
      : sequence(std::move(owned)),
        on_output(std::move(listener)),
        output(sequence->tokens.data() + sequence->prompt_length),
        output_logprobs(sequence->output_logprobs.entries.data()),
        wants_mask(sequence->awaits_mask()) {
    if (!sequence->mask.empty()) drafts.reserve(kMaxDrafts);
  }

  const std::unique_ptr<Sequence> sequence;
  const std::function<void()> on_output;
  // Stable, since they never outgrow their reservations.
  const Token* const output;
  const TokenLogprob* const output_logprobs;

  // Guarded by `SharedState::mutex`.
  int published = 0;  // tokens of `output`
  bool wants_mask;
  std::vector<Token> drafts;  // for the grammar to look at
  FinishReason finish_reason = FinishReason::kNone;
  const char* error = "";
};

// Where the stepping thread and its callers meet. Streams keep it alive after the engine is gone.
struct SharedState {
  // Wakes the stepping thread, which has something new to look at. Call it with the mutex held.
  void wake() {
    has_work = true;
    work_arrived.notify_one();
  }

  std::mutex mutex;
  std::condition_variable work_arrived;
  std::condition_variable progressed;
  bool has_work = false;
  std::vector<std::shared_ptr<RequestState>> arrivals;
  bool wants_load = false;
  std::vector<std::vector<int64_t>> expert_load;  // the answer to that
  bool closing = false;
  std::string failure;  // what stopped the device for good, if anything has
  std::string recovering;
  int64_t rank_restarts = 0;
  EngineStats stats;
  std::optional<Clock::time_point> busy_since;
};

// The thread that drives an EngineCore. It sleeps while there is nothing to do.
class EngineThread {
 public:
  // `max_requests` bounds those that run and wait. Without `recovery`, a lost rank ends it.
  EngineThread(EngineCore& core, std::optional<int64_t> max_requests, Recovery* recovery = nullptr)
      : core_(core), max_requests_(max_requests), recovery_(recovery) {
    shared_->stats = core.scheduler.stats();
    thread_ = std::thread([this] { serve(); });
  }
  EngineThread(const EngineThread&) = delete;
  EngineThread& operator=(const EngineThread&) = delete;
  ~EngineThread();

  void submit(std::span<const std::shared_ptr<RequestState>> states);
  // As it stands between two steps.
  std::vector<std::vector<int64_t>> expert_load();
  EngineStats stats() const;
  const std::shared_ptr<SharedState>& shared() const { return shared_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void serve();
  void recover(const std::string& cause);
  // Publishes progress and takes new work. If nothing can run, it waits for some. False when
  // closing.
  bool process_requests(bool is_stuck);
  void take_arrivals();
  void publish();
  void await_masks(Lock& lock, Clock::duration last_step);
  void report_expert_load(Lock& lock);
  void end_all();

  EngineCore& core_;
  std::optional<int64_t> max_requests_;
  Recovery* recovery_;
  std::shared_ptr<SharedState> shared_ = std::make_shared<SharedState>();
  std::vector<std::shared_ptr<RequestState>> active_;  // guarded by the shared mutex
  std::vector<const RequestState*> asked_for_masks_;   // by the latest `publish`
  std::thread thread_;
};

}  // namespace sluice
