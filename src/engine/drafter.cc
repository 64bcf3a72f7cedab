#include "engine/drafter.h"

#include <algorithm>

#include "engine/outputs.h"

namespace sluice {
namespace {

constexpr size_t kShortestMatch = 2;
constexpr size_t kLongestMatch = 6;

// A chain stops before the end of thinking or a grammar's trigger, so that one set of rules samples
// all of its rows.
bool add_draft(Sequence& sequence, Token token) {
  const bool ends_thinking = sequence.is_thinking() && token == sequence.thinking->end;
  if (token == kNoToken || ends_thinking || sequence.is_trigger(token)) return false;
  sequence.tokens.push_back(token);
  ++sequence.drafted;
  return true;
}

}  // namespace

std::span<const Token> look_up_continuation(std::span<const Token> tokens) {
  const size_t size = tokens.size();
  size_t best_length = kShortestMatch - 1;
  size_t best_end = size;
  for (size_t end = size - 1; end > best_length && best_length < kLongestMatch; --end) {
    const size_t most = std::min(end, kLongestMatch);
    size_t length = 0;
    while (length < most && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= best_length) continue;
    best_length = length;
    best_end = end;
  }
  return tokens.subspan(best_end);
}

Drafter::Drafter(const Limits& limits) {
  step.reserve(limits.max_batched_tokens, limits.max_sequences);
  wishes.reserve(limits.max_sequences);
  chains_.reserve(limits.max_sequences);
}

void Drafter::choose(Scheduler& scheduler, FunctionRef<int(const Sequence&)> wanted) {
  chains_.clear();
  int first_row = 0;
  for (const Scheduled& share : scheduler.scheduled()) {
    Sequence& sequence = *share.sequence;
    const int last_row = first_row + share.kept_rows() - 1;
    first_row += share.rows;
    // A grammar gives one mask at a time.
    if (sequence.finished() || sequence.needs_mask()) continue;
    const int drafts = scheduler.make_room_for_drafts(sequence, wanted(sequence));
    if (drafts > 0) chains_.push_back({&sequence, drafts, last_row});
  }
}

void Drafter::look_up() {
  for (const Chain& chain : chains_) {
    Sequence& sequence = *chain.sequence;
    const std::span<const Token> found = look_up_continuation(sequence.tokens);
    if (found.empty()) continue;
    // A short period runs on into the drafts themselves.
    size_t next = sequence.tokens.size() - found.size();
    while (sequence.drafted < chain.wanted && add_draft(sequence, sequence.tokens[next])) ++next;
  }
}

// The head's row at a position takes the hidden state there, and the token after it.
void Drafter::add_rows(const Sequence& sequence, int first_position, int end, int first_carried) {
  if (end <= first_position) return;
  step.sequences.push_back({.first_row = step.rows(),
                            .rows = end - first_position,
                            .pages = sequence.pages,
                            .state_writes = {}});
  for (int position = first_position; position < end; ++position) {
    step.tokens.push_back(sequence.tokens[position + 1]);
    step.positions.push_back(position);
    step.carried_rows.push_back(first_carried++);
  }
}

void Drafter::prepare(Pass pass, std::span<const Scheduled> shares) {
  step.clear();
  step.pass = pass;
  wishes.clear();
  if (pass == Pass::kDraftKeys) {
    auto chain = chains_.begin();
    int first_row = 0;
    for (const Scheduled& share : shares) {
      const Sequence& sequence = *share.sequence;
      int end = std::min(sequence.computed + share.kept_rows(), sequence.length() - 1);
      if (chain != chains_.end() && chain->sequence == &sequence) {
        ++chain;
        --end;
      }
      if (sequence.finish_reason != FinishReason::kError)
        add_rows(sequence, sequence.computed, end, first_row);
      first_row += share.rows;
    }
    return;
  }
  for (Chain& chain : chains_) {
    const Sequence& sequence = *chain.sequence;
    const int position = sequence.length() + sequence.drafted - 2;
    step.output_rows.push_back(step.rows());
    add_rows(sequence, position, position + 1, std::exchange(chain.row, step.rows()));
    // With the model's own draw, a head that has the distribution right has the token right.
    wishes.samples.push_back(sample_request_at(sequence, position + 1));
    wishes.rows.emplace_back();
  }
}

void Drafter::take(const Readings& readings) {
  if (step.pass == Pass::kDraftKeys) return;
  for (Chain& chain : chains_) {
    if (!add_draft(*chain.sequence, readings.tokens[chain.row])) chain.wanted = 0;
  }
  std::erase_if(chains_,
                [](const Chain& chain) { return chain.sequence->drafted >= chain.wanted; });
}

}  // namespace sluice
