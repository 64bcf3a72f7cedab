#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "engine/forks.h"

namespace sluice {
namespace {

// Waiting sequences that one step looks up in the cache and passes over.
constexpr int kMostPassedOver = 64;
// Fewer tokens than this are computed twice rather than waited for.
constexpr int kLeastSharedTokens = 32;
// What a neighbour and a place in the queue cost a sequence, as tokens of prefill.
constexpr int kNeighbourCost = 32;
constexpr int kQueueCost = 1024;

}  // namespace

Scheduler::Scheduler(const Limits& limits) : limits_(limits), cache_(limits) {
  step_.reserve(limits.max_batched_tokens, limits.max_sequences);
  draft_slots_.reserve(limits.draft_slots);
  scheduled_.reserve(limits.max_sequences);
  prompts_.reserve(limits.max_sequences);
  state_writes_.reserve(limits.state_slots);
  written_forks_.reserve(limits.state_slots);
}

int64_t Scheduler::cost_of(const Sequence& sequence) {
  const int64_t others = std::ssize(running_) + std::ssize(waiting_);
  const int64_t queued = std::max<int64_t>(0, others + 1 - limits_.max_sequences);
  const int resumable = cache_.find(sequence.key(), sequence.first_output()).resumable;
  return sequence.length() - resumable + others * kNeighbourCost + queued * kQueueCost;
}

bool Scheduler::is_streaming() const {
  return std::ranges::any_of(running_, [](const Sequence* sequence) {
    return sequence->interactive && sequence->length() > sequence->prompt_length;
  });
}

Step& Scheduler::schedule(int paced_rows, bool is_paced) {
  step_.clear();
  scheduled_.clear();
  prompts_.clear();
  state_writes_.clear();
  written_forks_.clear();
  spare_rows_ = limits_.max_batched_tokens;
  spare_outputs_ = limits_.max_outputs;

  share_among_batches();
  schedule_decoding();
  seat_waiting();
  schedule_prompts(is_paced ? std::min(paced_rows, spare_rows_) : spare_rows_, paced_rows);
  for (const Scheduled& share : scheduled_) append_to_step(share);
  spare_drafts_ = limits_.max_outputs - static_cast<int>(scheduled_.size());
  if (limits_.has_state) spare_drafts_ = std::min(spare_drafts_, limits_.draft_slots);
  return step_;
}

// A large batch must not keep others waiting. Each step moves at most one place between two.
void Scheduler::share_among_batches() {
  const auto running = [](const Sequence* sequence) { return *sequence->running_in_batch; };
  const auto first = std::ranges::min_element(waiting_, {}, [&](const Sequence* sequence) {
    return std::pair(sequence->awaits_mask(), running(sequence));
  });
  if (first == waiting_.end() || (*first)->awaits_mask()) return;
  waiting_.splice(waiting_.begin(), waiting_, first);
  if (std::ssize(running_) < limits_.max_sequences && *first != lacked_pages_) return;
  const auto last = std::ranges::max_element(running_.rbegin(), running_.rend(), {}, running);
  if (last != running_.rend() && running(*last) > running(*first) + 1)
    preempt(std::prev(last.base()), std::next(first));
}

void Scheduler::preempt(std::list<Sequence*>::iterator running,
                        std::list<Sequence*>::iterator place) {
  cache_.unseat(**running);
  --*(*running)->running_in_batch;
  waiting_.splice(place, running_, running);
  ++totals_.preemptions;
}

void Scheduler::schedule_decoding() {
  // Making room removes only later entries.
  for (Sequence* sequence : running_) {
    if (sequence->pending() > 1) {
      prompts_.push_back(sequence);
    } else if (!sequence->awaits_mask() && make_room_to_decode(*sequence)) {
      give_rows(*sequence, 1);
    }
  }
  for (Scheduled& share : scheduled_) give_draft_rows(share);
}

int Scheduler::make_room_for_drafts(Sequence& sequence, int wanted) {
  // The last draft's row samples a token too.
  int drafts = std::min({wanted, spare_drafts_, sequence.max_length - sequence.length() - 1});
  const auto room = [&] {
    return static_cast<int>(sequence.pages.size()) * kPageTokens - sequence.length();
  };
  if (drafts > 0 && drafts > room()) cache_.add_page(sequence);
  drafts = std::max(0, std::min(drafts, room()));
  spare_drafts_ -= drafts;
  return drafts;
}

void Scheduler::give_draft_rows(Scheduled& share) {
  const int most = std::min({share.sequence->drafted, spare_rows_, spare_outputs_});
  for (; share.drafts < most; ++share.drafts) {
    if (!limits_.has_state) continue;
    const bool may_take = std::ssize(draft_slots_) < limits_.draft_slots;
    const int32_t slot = may_take ? cache_.slot_for_draft() : kNoSlot;
    if (slot == kNoSlot) break;
    draft_slots_.push_back(slot);
  }
  share.sequence->keep_drafts(share.drafts);
  share.rows += share.drafts;
  share.outputs += share.drafts;
  spare_rows_ -= share.drafts;
  spare_outputs_ -= share.drafts;
}

bool Scheduler::make_room_to_decode(Sequence& sequence) {
  if (sequence.length() <= std::ssize(sequence.pages) * kPageTokens) return true;
  while (!cache_.add_page(sequence)) {
    if (running_.back() == &sequence) return false;
    preempt(std::prev(running_.end()), waiting_.begin());
  }
  return true;
}

// One that lacks pages holds up those behind it, or they could starve it.
void Scheduler::seat_waiting() {
  lacked_pages_ = nullptr;
  auto next = waiting_.begin();
  for (int passed_over = 0; next != waiting_.end() && passed_over < kMostPassedOver &&
                            std::ssize(running_) < limits_.max_sequences;) {
    const auto entry = next++;
    Sequence& sequence = **entry;
    if (sequence.awaits_mask()) continue;
    const PrefixCache::Match match = cache_.find(sequence.key(), sequence.first_output());
    if (waits_for_shared_prefix(sequence, match.resumable)) {
      ++passed_over;
      continue;
    }
    if (!cache_.seat(sequence, match, step_.page_copies)) {
      lacked_pages_ = &sequence;
      return;
    }
    ++*sequence.running_in_batch;
    if (!sequence.has_started) note_start(sequence, match);
    running_.splice(running_.end(), waiting_, entry);
    prompts_.push_back(&sequence);
  }
}

// Requests that arrive together compute what they share once: the first leaves a snapshot there.
bool Scheduler::waits_for_shared_prefix(const Sequence& sequence, int resumable) {
  if (!limits_.caches_prefixes) return false;
  const int lookahead = limits_.cache_lookahead;
  const auto usable = std::span(sequence.tokens).first(sequence.first_output() + lookahead);
  return std::ranges::any_of(prompts_, [&](Sequence* leader) {
    if (leader->cache_salt != sequence.cache_salt) return false;
    const auto equal = std::ranges::mismatch(usable, leader->tokens).in1 - usable.begin();
    const int shared = static_cast<int>(equal) - lookahead;
    return shared >= std::max(resumable + kLeastSharedTokens, leader->computed + 1) &&
           add_fork(*leader, shared);
  });
}

void Scheduler::note_start(Sequence& sequence, const PrefixCache::Match& match) {
  sequence.has_started = true;
  sequence.queue_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - sequence.arrival).count();
  sequence.cached_tokens = match.resumable;
  sequence.matched_tokens = match.matched > 0 ? match.matched + limits_.cache_lookahead : 0;
  totals_.prompt_tokens += sequence.prompt_length;
  totals_.cached_tokens += match.resumable;
  cache_.review_skipped(sequence, sequence.forks);
  // Two requests have now parted here, so a third may.
  const int branch = std::min(match.matched, sequence.length() - 1);
  if (branch - match.resumable >= kForkSpacing) add_fork(sequence, branch);
}

void Scheduler::schedule_prompts(int budget, int paced_rows) {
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

// Returns how many it gave.
int Scheduler::give_rows(Sequence& sequence, int most) {
  const int before_outputs = std::max(0, sequence.first_output() - sequence.computed);
  const int rows =
      std::min({sequence.pending(), most, spare_rows_, before_outputs + spare_outputs_});
  if (rows == 0 || spare_outputs_ == 0) return 0;
  const int outputs = std::max(1, rows - before_outputs);
  scheduled_.push_back({&sequence, rows, outputs});
  spare_rows_ -= rows;
  spare_outputs_ -= outputs;
  return rows;
}

void Scheduler::append_to_step(const Scheduled& share) {
  const Sequence& sequence = *share.sequence;
  const int end = sequence.computed + share.rows;
  const size_t first_write = state_writes_.size();
  const auto write = [&](const Fork& fork, int32_t slot) {
    if (slot == kNoSlot) return;
    state_writes_.push_back({.position = fork.length - 1, .slot = slot});
    written_forks_.push_back(fork);
  };
  auto fork = std::ranges::upper_bound(sequence.forks, sequence.computed, {}, &Fork::length);
  for (; fork != sequence.forks.end() && fork->length < end; ++fork)
    write(*fork, cache_.slot_for(*fork));
  for (int length = end - share.drafts; length < end && limits_.has_state; ++length) {
    write({.length = length}, draft_slots_.back());
    draft_slots_.pop_back();
  }
  write({.length = end}, sequence.slot);

  step_.sequences.push_back({.first_row = step_.rows(),
                             .rows = share.rows,
                             .pages = sequence.pages,
                             .has_initial_state = sequence.computed > 0,
                             .read_slot = sequence.read_slot,
                             .state_writes = std::span(state_writes_).subspan(first_write)});
  for (int position = sequence.computed; position < end; ++position) {
    if (position >= end - share.outputs) step_.output_rows.push_back(step_.rows());
    step_.tokens.push_back(sequence.tokens[position]);
    step_.positions.push_back(position);
  }
}

void Scheduler::complete() {
  for (size_t index = 0; index < scheduled_.size(); ++index) {
    const std::span<const StateWrite> writes = step_.sequences[index].state_writes;
    complete(scheduled_[index], writes.first(writes.size() - 1));
  }
  totals_.computed_tokens += step_.rows();
}

// `writes` are those to other slots than the sequence's own.
void Scheduler::complete(const Scheduled& share, std::span<const StateWrite> writes) {
  Sequence& sequence = *share.sequence;
  const bool failed = sequence.finish_reason == FinishReason::kError;
  const int rows = share.kept_rows();
  if (!failed) cache_.advance(sequence, rows);
  for (const StateWrite& write : writes) {
    if (!failed && share.drafts == 0) {
      cache_.keep_snapshot(sequence, written_forks_[&write - state_writes_.data()], write.slot);
    } else if (!failed && write.position == sequence.computed - 1) {
      cache_.roll_back(sequence, write.slot);
    } else {
      cache_.give_back(write.slot);
    }
  }
  if (failed) cache_.discard(sequence);
  if (sequence.finished()) return;
  if (const auto fork = present_fork(sequence, rows)) cache_.snapshot_now(sequence, fork->likely);
}

void Scheduler::retire() {
  const auto has_ended = [&](Sequence* sequence) {
    if (sequence->cancelled && !sequence->finished())
      sequence->finish_reason = FinishReason::kCancelled;
    if (sequence->finished() && sequence->is_seated()) {
      cache_.unseat(*sequence);
      --*sequence->running_in_batch;
    }
    return sequence->finished();
  };
  running_.remove_if(has_ended);
  waiting_.remove_if(has_ended);
}

void Scheduler::add_stats_to(EngineStats& stats) const {
  const CacheUse use = cache_.use();
  stats.running += static_cast<int>(running_.size());
  stats.waiting += static_cast<int>(waiting_.size());
  stats.computed_tokens += totals_.computed_tokens;
  stats.prompt_tokens += totals_.prompt_tokens;
  stats.cached_tokens += totals_.cached_tokens;
  stats.preemptions += totals_.preemptions;
  stats.pages += limits_.kv_pages;
  stats.used_pages += use.used_pages;
  stats.cached_pages += use.cached_pages;
  stats.slots += limits_.state_slots;
  stats.used_slots += use.used_slots;
  stats.cached_slots += use.cached_slots;
}

}  // namespace sluice
