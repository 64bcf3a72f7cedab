#include "scheduler/rank_scheduler.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "scheduler/branch_points.h"
#include "scheduler/outputs.h"

namespace sluice {
namespace {

// Waiting sequences that one step looks up in the cache and passes over.
constexpr int kMaxPassedOver = 64;
// Fewer tokens than this are computed twice rather than waited for.
constexpr int kMinSharedTokens = 32;
// What a neighbour and a place in the queue cost a sequence, as tokens of prefill.
constexpr int kNeighbourCost = 32;
constexpr int kQueueCost = 1024;

bool can_run_ahead(const ScheduledSequence& scheduled) {
  const Sequence& sequence = *scheduled.sequence;
  const bool is_steered = !sequence.mask.empty() ||
                          (sequence.thinking && sequence.thinking->budget) ||
                          sequence.length() < sequence.min_length;
  return sequence.pending() == 1 && sequence.length() + 1 < sequence.max_length &&
         !sequence.finished() && !sequence.cancelled && !is_steered;
}

}  // namespace

RankScheduler::RankScheduler(const Limits& limits) : limits_(limits), cache_(limits) {
  batch_.reserve(limits.max_sequences);
  prompts_.reserve(limits.max_sequences);
  state_writes_.reserve(limits.state_slots);
  new_snapshots_.reserve(limits.state_slots);
}

void RankScheduler::add(Sequence& sequence) {
  const auto goes_before = [&](const Sequence* other) {
    return other->priority <= sequence.priority;
  };
  waiting_.insert(std::find_if(waiting_.rbegin(), waiting_.rend(), goes_before).base(), &sequence);
}

int64_t RankScheduler::cost_of(const Sequence& sequence) {
  const int64_t others = std::ssize(running_) + std::ssize(waiting_);
  const int64_t queued = std::max<int64_t>(0, others + 1 - limits_.max_sequences);
  const int resumable = cache_.find(sequence.key(), sequence.first_output()).resumable;
  return sequence.length() - resumable + others * kNeighbourCost + queued * kQueueCost;
}

bool RankScheduler::has_interactive_decode() const {
  return std::ranges::any_of(running_, [](const Sequence* sequence) {
    return sequence->interactive && sequence->length() > sequence->prompt_length;
  });
}

void RankScheduler::schedule(int paced_rows, bool is_paced, Step& step) {
  step.clear();
  batch_.clear();
  prompts_.clear();
  wanted_images_.clear();
  budget_ = {limits_.max_batched_tokens, limits_.max_outputs};

  share_among_submissions();
  schedule_decodes();
  drafter_.schedule(batch_, budget_);
  admit_waiting(step.page_copies);
  schedule_prompts(is_paced ? std::min(paced_rows, budget_.rows) : budget_.rows, paced_rows);
  for (const ScheduledSequence& scheduled : batch_) append_to_step(scheduled, step);
}

bool RankScheduler::schedule_ahead(Step& step) {
  const auto has_room = [&](const ScheduledSequence& scheduled) {
    return cache_.spare_positions(*scheduled.sequence) > 0 || cache_.add_page(*scheduled.sequence);
  };
  if (!waiting_.empty() || batch_.size() < running_.size() ||
      !std::ranges::all_of(batch_, can_run_ahead) || !std::ranges::all_of(batch_, has_room))
    return false;

  step.clear();
  for (ScheduledSequence& scheduled : batch_) {
    const Sequence& sequence = *scheduled.sequence;
    const int position = sequence.length();
    // A state that is to be a snapshot must stay where the running step leaves it.
    const auto point = branch_point_at(sequence, position, /*rows=*/1);
    const int32_t new_slot = point ? cache_.slot_for(*point) : kNoSlot;
    const StateWrite write = {position, new_slot != kNoSlot ? new_slot : sequence.slot};
    scheduled.slot_ahead = write.slot;
    step.add_sequence({&kPendingToken, 1}, position, sequence.pages, sequence.slot, {&write, 1});
    sequence.images.add_to_step(step);
    request_logits_ahead(sequence, step);
  }
  return true;
}

// A large submission must not keep others waiting. Each step moves at most one place between two.
void RankScheduler::share_among_submissions() {
  const auto running = [](const Sequence* sequence) { return *sequence->running_siblings; };
  const auto first = std::ranges::min_element(waiting_, {}, [&](const Sequence* sequence) {
    return std::tuple(sequence->awaits_mask(), sequence->priority, running(sequence));
  });
  if (first == waiting_.end() || (*first)->awaits_mask()) return;
  waiting_.splice(waiting_.begin(), waiting_, first);
  if (std::ssize(running_) < limits_.max_sequences && *first != lacked_pages_) return;
  const auto last = std::ranges::max_element(running_.rbegin(), running_.rend(), {}, running);
  if (last != running_.rend() && running(*last) > running(*first) + 1 &&
      (*last)->priority >= (*first)->priority)
    preempt(std::prev(last.base()), std::next(first));
}

void RankScheduler::preempt(Queue::iterator running, Queue::iterator place) {
  cache_.free(**running);
  --*(*running)->running_siblings;
  waiting_.splice(place, running_, running);
  ++totals_.preemptions;
}

void RankScheduler::schedule_decodes() {
  // Making room removes only later entries.
  for (Sequence* sequence : running_) {
    if (sequence->pending() > 1) {
      prompts_.push_back(sequence);
    } else if (!sequence->awaits_mask() && make_room_to_decode(*sequence)) {
      give_rows(*sequence, 1);
    }
  }
}

bool RankScheduler::make_room_to_decode(Sequence& sequence) {
  if (cache_.spare_positions(sequence) >= 0) return true;
  while (!cache_.add_page(sequence)) {
    if (running_.back() == &sequence) return false;
    preempt(std::prev(running_.end()), waiting_.begin());
  }
  return true;
}

// One that lacks pages holds up those behind it, or they could starve it.
void RankScheduler::admit_waiting(std::vector<PageCopy>& page_copies) {
  lacked_pages_ = nullptr;
  auto next = waiting_.begin();
  for (int passed_over = 0; next != waiting_.end() && passed_over < kMaxPassedOver &&
                            std::ssize(running_) < limits_.max_sequences;) {
    const auto entry = next++;
    Sequence& sequence = **entry;
    if (sequence.awaits_mask()) continue;
    const PrefixCache::Match match = cache_.find(sequence.key(), sequence.first_output());
    if (waits_for_shared_prefix(sequence, match.resumable) ||
        (disk_ && disk_->is_fetching(sequence, sequence.first_output(), match)) ||
        ready_rows(sequence, match.resumable) == 0) {
      ++passed_over;
      continue;
    }
    if (!cache_.allocate(sequence, match, page_copies)) {
      lacked_pages_ = &sequence;
      return;
    }
    ++*sequence.running_siblings;
    if (!sequence.has_started) note_start(sequence, match);
    running_.splice(running_.end(), waiting_, entry);
    prompts_.push_back(&sequence);
  }
}

// Requests that arrive together compute what they share once: the first leaves a snapshot there.
bool RankScheduler::waits_for_shared_prefix(const Sequence& sequence, int resumable) {
  if (!limits_.caches_prefixes) return false;
  const int lookahead = limits_.cache_lookahead;
  const auto usable = std::span(sequence.tokens).first(sequence.first_output() + lookahead);
  return std::ranges::any_of(prompts_, [&](Sequence* leader) {
    if (leader->cache_salt != sequence.cache_salt) return false;
    const auto equal = std::ranges::mismatch(usable, leader->tokens).in1 - usable.begin();
    const int shared = static_cast<int>(equal) - lookahead;
    return shared >= std::max(resumable + kMinSharedTokens, leader->computed + 1) &&
           add_branch_point(*leader, shared);
  });
}

void RankScheduler::note_start(Sequence& sequence, const PrefixCache::Match& match) {
  sequence.has_started = true;
  sequence.queue_seconds = seconds_since(sequence.arrival);
  sequence.cached_tokens = match.resumable;
  sequence.matched_tokens = match.matched > 0 ? match.matched + limits_.cache_lookahead : 0;
  totals_.prompt_tokens += sequence.prompt_length;
  totals_.cached_tokens += match.resumable;
  cache_.review_skipped_snapshots(sequence, sequence.branch_points);
  // Two requests have now parted here, so a third may.
  const int branch = std::min(match.matched, sequence.length() - 1);
  if (branch - match.resumable >= kBranchPointSpacing) add_branch_point(sequence, branch);
}

void RankScheduler::schedule_prompts(int budget, int paced_rows) {
  prompt_rows_ = 0;
  if (prompts_.empty()) return;
  // The oldest keeps a share, so that no run of short prompts can starve it.
  const Sequence* oldest = prompts_.front();
  int kept_rows = std::min(oldest->pending(), budget / 4);
  bool begins_a_reply = false;
  for (auto next = prompts_.begin(); next != prompts_.end() && prompt_rows_ < budget; ++next) {
    const auto shortest = std::ranges::min_element(next, prompts_.end(), {}, &Sequence::pending);
    std::rotate(next, shortest, shortest + 1);
    Sequence& sequence = **next;
    if (&sequence == oldest) kept_rows = 0;
    if (begins_a_reply && sequence.pending() > budget - prompt_rows_) {
      budget = std::min(budget, std::max(paced_rows, prompt_rows_ + paced_rows / 4));
      kept_rows = std::min(kept_rows, budget - prompt_rows_);
      begins_a_reply = false;
    }
    const int rows = give_rows(sequence, budget - prompt_rows_ - kept_rows);
    begins_a_reply = begins_a_reply || (sequence.interactive && rows == sequence.pending());
    prompt_rows_ += rows;
  }
}

// Those from `position` up to the first image that is yet to be encoded, which it asks for.
int RankScheduler::ready_rows(Sequence& sequence, int position) {
  SequenceImage* missing = sequence.images.first_missing(position);
  if (missing == nullptr) return sequence.length() - position;
  const int rows = std::max(0, missing->offset - position);
  // Only what the next step could reach, so that a sequence holds few embeddings at a time.
  if (rows < limits_.max_batched_tokens) wanted_images_.push_back(missing);
  return rows;
}

void RankScheduler::take_wanted_images(std::vector<SequenceImage*>& images) {
  std::ranges::copy(wanted_images_, std::back_inserter(images));
  wanted_images_.clear();
}

// Returns how many it gave.
int RankScheduler::give_rows(Sequence& sequence, int limit) {
  const int before_outputs = std::max(0, sequence.first_output() - sequence.computed);
  const int rows = std::min({ready_rows(sequence, sequence.computed), limit, budget_.rows,
                             before_outputs + budget_.outputs});
  if (rows == 0 || budget_.outputs == 0) return 0;
  const int outputs = std::max(1, rows - before_outputs);
  batch_.push_back({&sequence, rows, outputs});
  budget_.rows -= rows;
  budget_.outputs -= outputs;
  return rows;
}

void RankScheduler::append_to_step(const ScheduledSequence& scheduled, Step& step) {
  const Sequence& sequence = *scheduled.sequence;
  const int end = sequence.computed + scheduled.rows;
  state_writes_.clear();
  for (const BranchPoint& point : sequence.branch_points) {
    const bool is_inside = point.length > sequence.computed && point.length < end;
    const int32_t slot = is_inside ? cache_.slot_for(point) : kNoSlot;
    if (slot == kNoSlot) continue;
    state_writes_.push_back({point.length - 1, slot});
    new_snapshots_.push_back({&sequence, point, slot});
  }
  drafter_.add_state_writes(scheduled, state_writes_);
  state_writes_.push_back({end - 1, sequence.slot});
  step.add_sequence(std::span(sequence.tokens).subspan(sequence.computed, scheduled.rows),
                    sequence.computed, sequence.pages, sequence.read_slot, state_writes_);
  sequence.images.add_to_step(step);
  const int previous = std::min(sequence.computed, limits_.previous_tokens);
  step.sequences.back().previous_tokens = Slice::appended(
      step.previous_tokens, std::span(sequence.tokens).first(sequence.computed).last(previous));
  sequence.images.restore_placeholders(sequence.computed - previous,
                                       std::span(step.previous_tokens).last(previous));
  request_logits(scheduled, step);
}

void RankScheduler::complete() {
  auto snapshot = new_snapshots_.begin();
  for (ScheduledSequence& scheduled : batch_) {
    Sequence& sequence = *scheduled.sequence;
    const bool failed = !sequence.is_finite;
    const int rows = failed ? 0 : scheduled.kept_rows();
    totals_.computed_tokens += scheduled.rows;
    if (!failed) cache_.advance(sequence, rows);
    if (disk_) save_branch_points(sequence, rows);
    sequence.images.release_before(sequence.computed);
    sequence.lost_steps.note_computed(sequence.computed);
    drafter_.roll_back(scheduled, rows);
    for (; snapshot != new_snapshots_.end() && snapshot->sequence == &sequence; ++snapshot) {
      failed ? cache_.release(snapshot->slot)
             : cache_.keep_snapshot(sequence, snapshot->point, snapshot->slot);
    }
    const auto point = branch_point_at(sequence, sequence.computed, rows);
    const int32_t slot_ahead = std::exchange(scheduled.slot_ahead, kNoSlot);
    sequence.is_in_flight = slot_ahead != kNoSlot;
    if (sequence.is_in_flight && slot_ahead != sequence.slot) {
      failed ? cache_.release(slot_ahead)
             : cache_.leave_snapshot(sequence, point.value(), slot_ahead);
    }
    if (failed && sequence.is_allocated()) cache_.discard(sequence);
    if (point && !sequence.is_in_flight && !sequence.finished())
      cache_.snapshot_now(sequence, point->likely);
  }
  new_snapshots_.clear();
}

// The likely ones among the latest `rows`.
void RankScheduler::save_branch_points(const Sequence& sequence, int rows) {
  for (const auto [length, likely] : sequence.branch_points) {
    if (likely && length > sequence.computed - rows && length <= sequence.computed)
      disk_->save_later(sequence, length);
  }
}

void RankScheduler::free_finished() {
  running_.remove_if([&](Sequence* sequence) {
    if (!sequence->settle()) return false;
    if (disk_) disk_->save_later(*sequence, sequence->computed);
    if (sequence->is_allocated()) cache_.free(*sequence);
    --*sequence->running_siblings;
    return true;
  });
  waiting_.remove_if(std::mem_fn(&Sequence::settle));
}

void RankScheduler::drop_caches() {
  for (Sequence* sequence : running_) {
    sequence->forget_caches();
    sequence->is_in_flight = false;
    --*sequence->running_siblings;
  }
  waiting_.splice(waiting_.begin(), running_);
  batch_.clear();
  wanted_images_.clear();
  new_snapshots_.clear();
  if (disk_) disk_->drop();
  cache_ = PrefixCache(limits_);
}

RankScheduler::Queue RankScheduler::take_sequences() {
  while (!running_.empty()) preempt(std::prev(running_.end()), waiting_.begin());
  return std::exchange(waiting_, {});
}

void RankScheduler::add_stats_to(EngineStats& stats) const {
  const CacheUsage use = cache_.use();
  stats.running += static_cast<int>(running_.size());
  stats.waiting += static_cast<int>(waiting_.size());
  stats.computed_tokens += totals_.computed_tokens;
  stats.prompt_tokens += totals_.prompt_tokens;
  stats.cached_tokens += totals_.cached_tokens;
  stats.restored_tokens += disk_ ? disk_->restored_tokens() : 0;
  stats.preemptions += totals_.preemptions;
  stats.pages += limits_.kv_pages;
  stats.used_pages += use.used_pages;
  stats.cached_pages += use.cached_pages;
  stats.slots += limits_.state_slots;
  stats.used_slots += use.used_slots;
  stats.cached_slots += use.cached_slots;
}

}  // namespace sluice
