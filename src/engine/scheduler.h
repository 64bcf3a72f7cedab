#pragma once

#include <algorithm>
#include <list>
#include <span>
#include <vector>

#include "cache/prefix_cache.h"
#include "engine/sequence.h"
#include "plan/plan.h"

namespace sluice {

// A sequence's share of a step.
struct Scheduled {
  Sequence* sequence = nullptr;
  int rows = 0;
  // Its last rows, which want logits. The very last always does, since that shows whether the
  // step's work is finite and may be cached.
  int outputs = 0;
  int drafts = 0;  // its last rows, too

  // Those that rejected drafts have not spoilt, from the delivery of tokens until `complete`.
  int kept_rows() const {
    return drafts > 0 ? std::max(1, sequence->length() - 1 - sequence->computed) : rows;
  }
};

// Decides what each of one rank's steps computes. Sequences are seated in order of arrival. Those
// that decode go first, and then the prompts with the least left to do. When pages run out, the
// latest to be seated gives up its own and goes on later, to the same bits.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits);

  // The sequence must stay alive until it has finished and `retire` has been called.
  void add(Sequence& sequence) { waiting_.push_back(&sequence); }
  // Roughly what the sequence would cost here, in tokens of prefill.
  int64_t cost_of(const Sequence& sequence);

  // Builds the next step. Prompts get only `paced_rows` if `is_paced`, or if they would otherwise
  // hold up an interactive request's first token.
  Step& schedule(int paced_rows, bool is_paced);
  std::span<const Scheduled> scheduled() const { return scheduled_; }
  // How many of the `wanted` drafts the sequence can have in the next step. It gets their pages.
  int make_room_for_drafts(Sequence& sequence, int wanted);
  // Call once the step has run, and its tokens and errors are in the sequences.
  void complete();
  // Lets go of the sequences that have finished or been cancelled.
  void retire();

  bool idle() const { return running_.empty() && waiting_.empty(); }
  // Whether someone waits for each token of a sequence that decodes.
  bool is_streaming() const;
  // Of the latest step.
  int prompt_rows() const { return prompt_rows_; }
  void add_stats_to(EngineStats& stats) const;

 private:
  void share_among_batches();
  void preempt(std::list<Sequence*>::iterator running, std::list<Sequence*>::iterator place);
  void schedule_decoding();
  bool make_room_to_decode(Sequence& sequence);
  void give_draft_rows(Scheduled& share);
  void seat_waiting();
  bool waits_for_shared_prefix(const Sequence& sequence, int resumable);
  void note_start(Sequence& sequence, const PrefixCache::Match& match);
  void schedule_prompts(int budget, int paced_rows);
  int give_rows(Sequence& sequence, int most);
  void append_to_step(const Scheduled& share);
  void complete(const Scheduled& share, std::span<const StateWrite> writes);

  Limits limits_;
  PrefixCache cache_;
  // Lists, so that sequences move between them with no allocation.
  std::list<Sequence*> waiting_;
  std::list<Sequence*> running_;            // in the order in which they were seated
  const Sequence* lacked_pages_ = nullptr;  // to be seated in the latest step
  EngineStats totals_;

  Step step_;
  std::vector<Scheduled> scheduled_;
  std::vector<Sequence*> prompts_;
  std::vector<StateWrite> state_writes_;
  std::vector<Fork> written_forks_;   // of each state write
  std::vector<int32_t> draft_slots_;  // taken for this step, and not yet in `state_writes_`
  int spare_drafts_ = 0;              // of the next step
  int spare_rows_ = 0;
  int spare_outputs_ = 0;
  int prompt_rows_ = 0;
};

}  // namespace sluice
