#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"

namespace sluice {

Scheduler::Scheduler(const Limits& limits)
    : limits_(limits), pages_(limits.kv_pages), slots_(limits.state_slots) {
  step_.tokens.reserve(limits.max_batched_tokens);
  step_.positions.reserve(limits.max_batched_tokens);
  step_.sequences.reserve(limits.max_sequences);
  step_.output_rows.reserve(limits.max_outputs);
  state_writes_.reserve(limits.max_sequences);
  scheduled_.reserve(limits.max_sequences);
}

// A sequence starts only if all that it has so far would fit, so that it is not evicted at once.
bool Scheduler::admit(Sequence& sequence) {
  if (std::cmp_equal(running_, limits_.max_sequences)) return false;
  if (ceil_div(sequence.length(), kPageTokens) > pages_.available()) return false;
  sequence.slot = slots_.take();
  ++running_;
  return true;
}

// Finds pages for up to `rows` more tokens of the sequence at `place`. Returns how many fit.
int Scheduler::reserve_pages(size_t place, int rows) {
  Sequence& sequence = *queue_[place];
  while (std::ssize(sequence.pages) * kPageTokens < sequence.computed + rows) {
    while (pages_.available() == 0 && running_ > place + 1) release(*queue_[running_ - 1]);
    if (pages_.available() == 0)
      return static_cast<int>(sequence.pages.size()) * kPageTokens - sequence.computed;
    sequence.pages.push_back(pages_.take());
  }
  return rows;
}

void Scheduler::release(Sequence& sequence) {
  if (sequence.slot < 0) return;
  for (; !sequence.pages.empty(); sequence.pages.pop_back())
    pages_.give_back(sequence.pages.back());
  slots_.give_back(std::exchange(sequence.slot, -1));
  sequence.computed = 0;
  --running_;
}

Step& Scheduler::schedule() {
  scheduled_.clear();
  int spare_rows = limits_.max_batched_tokens;
  int spare_outputs = limits_.max_outputs;
  for (size_t place = 0; place < queue_.size() && spare_rows > 0 && spare_outputs > 0; ++place) {
    Sequence& sequence = *queue_[place];
    if (place == running_ && !admit(sequence)) break;
    const int pending = sequence.length() - sequence.computed;
    const int wanted =
        std::min(pending, sequence.scores() ? std::min(spare_rows, spare_outputs) : spare_rows);
    const int rows = reserve_pages(place, wanted);
    if (rows == 0) break;
    const int outputs = sequence.scores() ? rows : rows == pending ? 1 : 0;
    scheduled_.push_back({&sequence, rows, outputs});
    spare_rows -= rows;
    spare_outputs -= outputs;
  }
  std::partition(scheduled_.begin(), scheduled_.end(),
                 [](const Scheduled& share) { return !share.sequence->scores(); });

  step_.tokens.clear();
  step_.positions.clear();
  step_.sequences.clear();
  step_.output_rows.clear();
  state_writes_.clear();
  for (const Scheduled& share : scheduled_) append_to_step(share);
  return step_;
}

void Scheduler::append_to_step(const Scheduled& share) {
  const Sequence& sequence = *share.sequence;
  const int end = sequence.computed + share.rows;
  state_writes_.push_back({.position = end - 1, .slot = sequence.slot});
  step_.sequences.push_back({.first_row = step_.rows(),
                             .rows = share.rows,
                             .pages = sequence.pages,
                             .has_initial_state = sequence.computed > 0,
                             .read_slot = sequence.slot,
                             .state_writes = {&state_writes_.back(), 1}});
  for (int position = sequence.computed; position < end; ++position) {
    if (position >= end - share.outputs) step_.output_rows.push_back(step_.rows());
    step_.tokens.push_back(sequence.tokens[position]);
    step_.positions.push_back(position);
  }
}

void Scheduler::retire() {
  std::erase_if(queue_, [&](Sequence* sequence) {
    if (sequence->cancelled && !sequence->finished())
      sequence->finish_reason = FinishReason::kCancelled;
    if (sequence->finished()) release(*sequence);
    return sequence->finished();
  });
}

}  // namespace sluice
