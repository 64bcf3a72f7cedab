#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/step_loop.h"

namespace sluice {

// A sequence, and the part of its progress that other threads may see.
struct Ticket {
  explicit Ticket(std::unique_ptr<Sequence> owned)
      : sequence(std::move(owned)), output(sequence->tokens.data() + sequence->prompt_length) {}

  const std::unique_ptr<Sequence> sequence;
  const Token* const output;  // stable, since the tokens never outgrow their reservation

  // Guarded by `Mailbox::mutex`.
  int published = 0;  // tokens of `output`
  FinishReason finish_reason = FinishReason::kNone;
  const char* error = "";
};

// Where the stepping thread and its callers meet. Streams keep it alive after the engine is gone.
struct Mailbox {
  std::mutex mutex;
  std::condition_variable work_arrived;
  std::condition_variable progressed;
  std::vector<std::shared_ptr<Ticket>> arrivals;
  bool wants_load = false;
  std::vector<std::vector<int64_t>> expert_load;  // the answer to that
  bool closing = false;
  std::string failure;  // what stopped the device for good, if anything has
};

// The thread that drives a StepLoop. It sleeps while there is nothing to do.
class Runner {
 public:
  explicit Runner(StepLoop& loop) : loop_(loop), thread_([this] { serve(); }) {}
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  void submit(std::span<const std::shared_ptr<Ticket>> tickets);
  // As it stands between two steps.
  std::vector<std::vector<int64_t>> expert_load();
  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }

 private:
  void serve();
  // Publishes progress and takes new work, waiting for some if need be. False when closing.
  bool exchange();
  void publish();

  StepLoop& loop_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::vector<std::shared_ptr<Ticket>> live_;
  std::thread thread_;
};

}  // namespace sluice
