#include "scheduler/drafter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "scheduler/outputs.h"

namespace sluice {
namespace {

constexpr size_t kLongestMatch = 6;  // which is trusted over the MTP head

// Tokenizers number their tokens roughly by frequency, one script after another. So a text that has
// kept to low numbers will mostly go on so, and its drafts need only the start of the output head.
int likely_vocabulary(std::span<const Token> tokens) {
  constexpr int kSmallest = 32768;
  std::array<Token, 256> window;
  const std::span recent = std::span(window).first(std::min(window.size(), tokens.size()));
  std::ranges::copy(tokens.last(recent.size()), recent.begin());
  const auto high = recent.end() - 1 - std::ssize(recent) / 32;
  std::ranges::nth_element(recent, high);
  return std::max(kSmallest, *high + *high / 2);
}

// A chain stops before the end of thinking or a grammar's trigger, so that one set of rules samples
// all of its rows. kNoToken and the tokens of images end it too.
bool add_draft(Sequence& sequence, Token token) {
  const bool ends_thinking = sequence.is_thinking() && token == sequence.thinking->end;
  if (token < 0 || ends_thinking || sequence.is_trigger(token)) return false;
  sequence.tokens.push_back(token);
  ++sequence.drafted;
  return true;
}

// The head's row at a position takes the hidden state there, and the token after it.
void add_rows(const Sequence& sequence, int first_position, int rows, int hidden_row, Step& step) {
  if (rows <= 0) return;
  step.add_sequence(std::span(sequence.tokens).subspan(first_position + 1, rows), first_position,
                    sequence.pages);
  sequence.images.add_to_step(step, /*shift=*/1);
  for (int row = 0; row < rows; ++row) step.hidden_rows.push_back(hidden_row + row);
}

}  // namespace

std::span<const Token> look_up_continuation(std::span<const Token> tokens, size_t shortest_match) {
  const size_t size = tokens.size();
  size_t best_length = shortest_match - 1;
  size_t best_end = size;
  for (size_t end = size - 1; end > best_length && best_length < kLongestMatch; --end) {
    const size_t limit = std::min(end, kLongestMatch);
    size_t length = 0;
    while (length < limit && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= best_length) continue;
    best_length = length;
    best_end = end;
  }
  return tokens.subspan(best_end);
}

Drafter::Drafter(const Limits& limits, PrefixCache& cache) : limits_(limits), cache_(cache) {
  slots_.reserve(limits.draft_slots);
  chains_.reserve(limits.max_sequences);
}

// The last draft's row samples a token too.
int Drafter::make_room(Sequence& sequence, int wanted) {
  const int drafts = std::min(wanted, sequence.max_length - sequence.length() - 1);
  if (drafts > std::max(0, cache_.spare_positions(sequence))) cache_.add_page(sequence);
  return std::max(0, std::min(drafts, cache_.spare_positions(sequence)));
}

void Drafter::take_guided_drafts(Sequence& sequence) {
  sequence.truncate_drafts(0);
  const std::vector<Token>& drafts = sequence.guided_drafts;
  const int count = make_room(sequence, static_cast<int>(drafts.size()));
  sequence.tokens.insert(sequence.tokens.end(), drafts.begin(), drafts.begin() + count);
  sequence.drafted = count;
}

void Drafter::schedule(std::span<ScheduledSequence> decoding, TokenBudget& budget) {
  slots_.clear();
  for (ScheduledSequence& scheduled : decoding) {
    if (scheduled.sequence->needs_mask()) take_guided_drafts(*scheduled.sequence);
    const size_t first_slot = slots_.size();
    const int limit = std::min({scheduled.sequence->drafted, budget.rows, budget.outputs});
    for (; scheduled.drafts < limit; ++scheduled.drafts) {
      if (!limits_.has_state) continue;
      const bool may_take = std::ssize(slots_) < limits_.draft_slots;
      const int32_t slot = may_take ? cache_.slot_for_draft() : kNoSlot;
      if (slot == kNoSlot) break;
      slots_.push_back(slot);
    }
    scheduled.draft_slots = {first_slot, slots_.size() - first_slot};
    scheduled.sequence->truncate_drafts(scheduled.drafts);
    scheduled.rows += scheduled.drafts;
    scheduled.outputs += scheduled.drafts;
    budget.rows -= scheduled.drafts;
    budget.outputs -= scheduled.drafts;
  }
}

void Drafter::add_state_writes(const ScheduledSequence& scheduled,
                               std::vector<StateWrite>& writes) const {
  int32_t position = scheduled.sequence->computed;
  for (const int32_t slot : scheduled.draft_slots.of(slots_)) writes.push_back({position++, slot});
}

void Drafter::roll_back(const ScheduledSequence& scheduled, int kept_rows) {
  int rows = 0;
  for (const int32_t slot : scheduled.draft_slots.of(slots_))
    ++rows == kept_rows ? cache_.roll_back(*scheduled.sequence, slot) : cache_.release(slot);
}

void Drafter::begin(std::span<const ScheduledSequence> batch,
                    FunctionRef<int(const Sequence&)> wanted) {
  batch_ = batch;
  chains_.clear();
  int spare_drafts = limits_.max_outputs - static_cast<int>(batch.size());
  if (limits_.has_state) spare_drafts = std::min(spare_drafts, limits_.draft_slots);
  int first_row = 0;
  for (const ScheduledSequence& scheduled : batch) {
    Sequence& sequence = *scheduled.sequence;
    const int last_row = first_row + scheduled.kept_rows() - 1;
    first_row += scheduled.rows;
    if (sequence.finished()) continue;
    const int drafts = make_room(sequence, std::min(wanted(sequence), spare_drafts));
    if (drafts == 0) continue;
    spare_drafts -= drafts;
    chains_.push_back({&sequence, drafts, last_row});
  }
}

void Drafter::propose_by_lookup(bool has_head) {
  std::erase_if(chains_, [&](const Chain& chain) {
    Sequence& sequence = *chain.sequence;
    const std::span<const Token> found = has_head
                                             ? look_up_continuation(sequence.tokens, kLongestMatch)
                                             : look_up_continuation(sequence.tokens);
    if (found.empty()) return false;
    // A short period runs on into the drafts themselves.
    size_t next = sequence.tokens.size() - found.size();
    while (sequence.drafted < chain.wanted && add_draft(sequence, sequence.tokens[next])) ++next;
    return true;
  });
}

void Drafter::prepare_keys(Step& step) const {
  auto chain = chains_.begin();
  int first_row = 0;
  for (const ScheduledSequence& scheduled : batch_) {
    const Sequence& sequence = *scheduled.sequence;
    int rows = std::min(scheduled.kept_rows(), sequence.pending() - 1);
    if (chain != chains_.end() && chain->sequence == &sequence) {
      ++chain;
      --rows;
    }
    if (sequence.finish_reason != FinishReason::kError)
      add_rows(sequence, sequence.computed, rows, first_row, step);
    first_row += scheduled.rows;
  }
}

void Drafter::prepare(Pass pass, Step& step) {
  step.clear();
  step.pass = pass;
  if (pass == Pass::kDraftKeys) return prepare_keys(step);
  step.draft_vocabulary = 0;
  for (Chain& chain : chains_) {
    const Sequence& sequence = *chain.sequence;
    step.draft_vocabulary = std::max(step.draft_vocabulary, likely_vocabulary(sequence.tokens));
    const int position = sequence.length() + sequence.drafted - 2;
    step.output_rows.push_back(step.rows());
    add_rows(sequence, position, 1, std::exchange(chain.row, step.rows()), step);
    // With the model's own draw, a head that has the distribution right has the token right.
    request_sample(sequence, position + 1, step);
  }
}

void Drafter::add_drafts(const Samples& samples) {
  for (Chain& chain : chains_) {
    if (!add_draft(*chain.sequence, samples.tokens[chain.row])) chain.wanted = 0;
  }
  std::erase_if(chains_,
                [](const Chain& chain) { return chain.sequence->drafted >= chain.wanted; });
}

}  // namespace sluice
