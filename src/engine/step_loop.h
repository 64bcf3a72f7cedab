#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "engine/requests.h"
#include "engine/scheduler.h"
#include "model/decoder.h"
#include "plan/plan.h"

namespace sluice {

// A loaded model and its sequences, stepped by one thread. Stepping allocates nothing.
class StepLoop {
 public:
  // The back end must have been made for this plan.
  StepLoop(Checkpoint checkpoint, const Plan& plan, std::unique_ptr<Backend> backend,
           const LoadProgress& progress = {});

  // Any thread may use this.
  const SequenceFactory& factory() const { return factory_; }
  Scheduler& scheduler() { return scheduler_; }
  Decoder& decoder() { return decoder_; }

  // Computes one step, and appends the tokens that it samples. Call `retire` between steps.
  void step();

 private:
  void sample(Buffer& logits);
  void deliver(const Scheduled& share, const Buffer& logits, int first_output);

  int vocab_size_;
  std::unique_ptr<Backend> backend_;
  Decoder decoder_;
  SequenceFactory factory_;
  Scheduler scheduler_;
  std::vector<SampleRequest> sample_requests_;
  std::vector<Token> sampled_;
};

}  // namespace sluice
