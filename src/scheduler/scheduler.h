#pragma once

#include <deque>

#include "scheduler/pacer.h"
#include "scheduler/speculator.h"

namespace sluice {

// Decides what runs on every rank, and knows of the model only through steps and their samples. An
// iteration is `schedule`, and then `update` with the samples of each set of steps until it returns
// no more. Steps last until the next of those calls.
class Scheduler {
 public:
  explicit Scheduler(const Plan& plan);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // These two come between iterations. A sequence goes to the rank that has the most of its prefix,
  // unless that one is much busier, and must stay alive until it has finished and been freed.
  void add(Sequence& sequence);
  void free_finished();
  // After a rank is lost, at any point: every sequence is to be computed again, as if preempted.
  // Returns whether one has failed for causing the loss; see LostSteps.
  bool recover(bool was_killed);

  // A step of the model for each group of ranks, or none if no sequence can go on.
  std::span<const Step> schedule();
  // Before `update`, with `async_scheduling`: the step after that one, if the same sequences will
  // only decode. It takes the place of the next iteration's `schedule`.
  std::span<const Step> schedule_ahead();
  bool is_ahead() const { return is_ahead_; }
  // Returns the steps of the MTP head that must follow, if any.
  std::span<const Step> update(std::span<const Samples> samples);

  // Those whose embeddings sequences are waiting for. Call it at the end of an iteration.
  std::vector<SequenceImage*> take_wanted_images();

  // Gives every group's prefix cache a tier on disk.
  void use_disk(const DiskTier::Shared& shared);
  // Between iterations. As `DiskTier::work`.
  bool work_on_disk(bool is_beside_steps);

  bool idle() const { return std::ranges::all_of(ranks_, &RankScheduler::idle); }
  const std::deque<RankScheduler>& ranks() const { return ranks_; }
  Speculator& speculator() { return speculator_; }
  EngineStats stats() const;

 private:
  // Hands all the sequences out anew, or only the first suspect if there is one.
  void reassign();

  int vocab_size_;
  int tp_size_;
  std::deque<RankScheduler> ranks_;
  Pacer pacer_;
  Speculator speculator_;
  std::vector<Step> steps_;
  std::vector<Step> steps_ahead_;  // empty without `async_scheduling`
  bool is_ahead_ = false;
  EngineStats totals_;
  Sequence* suspect_ = nullptr;  // it runs alone, and the others are held back
  RankScheduler::Queue held_back_;

  // Of the present iteration.
  Clock::time_point start_;
  int max_prompt_rows_ = 0;
  bool is_in_step_ = false;
  bool is_drafting_ = false;
};

}  // namespace sluice
