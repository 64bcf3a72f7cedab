#pragma once

#include <list>
#include <span>
#include <vector>

#include "cache/disk_tier.h"
#include "scheduler/drafter.h"

namespace sluice {

// Decides what each of one group's steps computes. Sequences are admitted by priority, and
// then in order of arrival.
// Those that decode go first, and then the prompts with the least left to do. When pages run out,
// the latest to be admitted is preempted, and is later recomputed to the same bits.
class RankScheduler {
 public:
  // A list, so that sequences move between two with no allocation.
  using Queue = std::list<Sequence*>;

  explicit RankScheduler(const Limits& limits);
  RankScheduler(const RankScheduler&) = delete;
  RankScheduler& operator=(const RankScheduler&) = delete;

  void use_disk(const DiskTier::Shared& shared, int group) {
    disk_ = std::make_unique<DiskTier>(shared, group, limits_, cache_);
  }
  DiskTier* disk() { return disk_.get(); }

  void add(Sequence& sequence);
  // Roughly what the sequence would cost here, in tokens of prefill.
  int64_t cost_of(const Sequence& sequence);

  // Prompts get only `paced_rows` if `is_paced`, or if they would otherwise hold up an interactive
  // request's first token.
  void schedule(int paced_rows, bool is_paced, Step& step);
  // While a step runs: the next token of each of its sequences, if nothing else is to be done and
  // none needs the host to see its token first. One that ends meanwhile computes a spare row.
  bool schedule_ahead(Step& step);
  // Call once the step has run, and its tokens and errors are in the sequences.
  void complete();
  void free_finished();
  // For when the caches' contents are lost, at any point of a step. Every sequence waits again.
  void drop_caches();
  // Between steps. Preempts them all and gives them up, in their order.
  Queue take_sequences();

  bool idle() const { return running_.empty() && waiting_.empty(); }
  // Whether someone waits for each token of a sequence that decodes.
  bool has_interactive_decode() const;
  // These two are of the latest step.
  std::span<const ScheduledSequence> batch() const { return batch_; }
  int prompt_rows() const { return prompt_rows_; }
  // Adds the images that sequences waited for in the latest step. They last until the next call
  // that frees sequences.
  void take_wanted_images(std::vector<SequenceImage*>& images);
  Drafter& drafter() { return drafter_; }
  void add_stats_to(EngineStats& stats) const;

 private:
  // One that the step writes.
  struct NewSnapshot {
    const Sequence* sequence;
    BranchPoint point;
    int32_t slot;
  };

  void share_among_submissions();
  void preempt(Queue::iterator running, Queue::iterator place);
  void schedule_decodes();
  bool make_room_to_decode(Sequence& sequence);
  void admit_waiting(std::vector<PageCopy>& page_copies);
  bool waits_for_shared_prefix(const Sequence& sequence, int resumable);
  void note_start(Sequence& sequence, const PrefixCache::Match& match);
  void schedule_prompts(int budget, int paced_rows);
  int ready_rows(Sequence& sequence, int position);
  void save_branch_points(const Sequence& sequence, int rows);
  int give_rows(Sequence& sequence, int limit);
  void append_to_step(const ScheduledSequence& scheduled, Step& step);

  Limits limits_;
  PrefixCache cache_;
  Drafter drafter_{limits_, cache_};
  std::unique_ptr<DiskTier> disk_;
  Queue waiting_;
  Queue running_;                           // in order of admission
  const Sequence* lacked_pages_ = nullptr;  // to be admitted to the latest step
  EngineStats totals_;

  std::vector<ScheduledSequence> batch_;
  std::vector<Sequence*> prompts_;
  std::vector<SequenceImage*> wanted_images_;
  std::vector<NewSnapshot> new_snapshots_;  // in the order of the batch
  std::vector<StateWrite> state_writes_;    // of one sequence
  TokenBudget budget_;
  int prompt_rows_ = 0;
};

}  // namespace sluice
