#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "comm/messages.h"
#include "engine/drafter.h"
#include "engine/pacer.h"
#include "engine/readout.h"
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

  // It goes to the rank that has the most of its prefix, unless that one is much busier. It must
  // stay alive until it has finished and retired.
  void add(Sequence& sequence);
  bool idle() const;
  // Computes one step, and appends the tokens that it samples. False if no sequence can go on.
  // Call `retire` between steps.
  bool step();
  void retire();

  int ranks() const { return static_cast<int>(ranks_.size()); }
  std::span<const Scheduled> scheduled(int rank) const {
    return ranks_[rank].scheduler.scheduled();
  }
  EngineStats stats() const;
  const Backend& backend() const { return *backend_; }
  // Tokens routed to each expert since loading, on all ranks: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load();

 private:
  struct Job {
    Step* step = nullptr;
    const Wishes* wishes = nullptr;
  };

  struct Rank {
    explicit Rank(const Limits& limits);

    Scheduler scheduler;
    Wishes wishes;
    Drafter drafter;
    Job job;  // of the pass that is running
  };

  // All ranks take part, as long as any has rows. False if none has.
  bool run_pass(FunctionRef<Job(Rank&)> prepare, FunctionRef<void(Rank&, const Readings&)> take);
  void speculate(bool only_decodes, double step_seconds);
  bool run_draft_pass(Pass pass);

  int vocab_size_;
  SpeculationPlan speculation_;
  Transport* transport_;
  std::unique_ptr<Backend> backend_;
  Decoder decoder_;
  SequenceFactory factory_;
  Readout readout_;
  Pacer pacer_;
  DraftBudget draft_budget_;
  double drafting_seconds_ = 0;  // spent on the next step's drafts
  std::vector<Rank> ranks_;
  Message message_;
  int64_t steps_ = 0;
  int64_t generated_tokens_ = 0;
  int64_t drafted_tokens_ = 0;
  int64_t accepted_tokens_ = 0;
};

}  // namespace sluice
