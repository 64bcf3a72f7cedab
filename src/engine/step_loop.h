#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "comm/messages.h"
#include "engine/requests.h"
#include "engine/scheduler.h"
#include "model/decoder.h"
#include "plan/plan.h"

namespace sluice {

// A loaded model and the sequences of all its ranks, stepped by one thread of the front rank.
// Stepping allocates nothing, apart from messages that outgrow all before them.
class StepLoop {
 public:
  // The back end must have been made for this plan and transport, which is null for one rank.
  StepLoop(Checkpoint checkpoint, const Plan& plan, std::unique_ptr<Backend> backend,
           Transport* transport = nullptr, const LoadProgress& progress = {});

  // Any thread may use this.
  const SequenceFactory& factory() const { return factory_; }

  // It goes to the rank with the fewest, and must stay alive until it has finished and retired.
  void add(Sequence& sequence);
  bool idle() const;
  // Computes one step, and appends the tokens that it samples. Call `retire` between steps.
  void step();
  void retire();

  int ranks() const { return static_cast<int>(ranks_.size()); }
  std::span<const Scheduled> scheduled(int rank) const {
    return ranks_[rank].scheduler.scheduled();
  }
  // Tokens routed to each expert since loading, on all ranks: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load();

 private:
  struct Rank {
    explicit Rank(const Limits& limits) : scheduler(limits) { samples.reserve(limits.max_outputs); }

    Scheduler scheduler;
    Step* step = nullptr;
    std::vector<SampleRequest> samples;
  };

  void deliver(const Rank& rank, std::span<const Token> tokens,
               FunctionRef<void(int first_output, std::span<float>)> read_logits) const;

  int vocab_size_;
  Transport* transport_;
  std::unique_ptr<Backend> backend_;
  Decoder decoder_;
  SequenceFactory factory_;
  std::vector<Rank> ranks_;
  std::vector<Token> sampled_;
  Message message_;
};

}  // namespace sluice
