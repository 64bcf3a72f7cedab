#pragma once

#include <deque>
#include <span>
#include <vector>

#include "cache/index_pool.h"
#include "engine/sequence.h"
#include "plan/plan.h"

namespace sluice {

// A sequence's share of a step.
struct Scheduled {
  Sequence* sequence = nullptr;
  int rows = 0;
  int outputs = 0;  // its last rows, which want logits
};

// Decides what each step computes. First come, first served: when pages run out, the latest
// arrival gives up its own and is computed again later, to the same bits.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits);

  // The sequence must stay alive until it has finished and `retire` has been called.
  void add(Sequence& sequence) { queue_.push_back(&sequence); }
  size_t sequences() const { return queue_.size(); }
  bool idle() const { return queue_.empty(); }

  // Builds the next step. The sequences that sample come before those that score.
  Step& schedule();
  std::span<const Scheduled> scheduled() const { return scheduled_; }

  // Lets go of the sequences that have finished or been cancelled.
  void retire();

 private:
  bool admit(Sequence& sequence);
  int reserve_pages(size_t place, int rows);
  void release(Sequence& sequence);
  void append_to_step(const Scheduled& share);

  Limits limits_;
  IndexPool pages_;
  IndexPool slots_;
  std::deque<Sequence*> queue_;  // in order of arrival; the first `running_` hold a slot
  size_t running_ = 0;

  Step step_;
  std::vector<StateWrite> state_writes_;
  std::vector<Scheduled> scheduled_;
};

}  // namespace sluice
