#include "support/toy_rank.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "base/numbers.h"

namespace sluice::test {
namespace {

constexpr uint64_t kSpoiled = 1;

Plan toy_plan(const Limits& limits) {
  Plan plan;
  plan.vocab_size = ToyRank::kVocabulary;
  plan.limits = limits;
  plan.sampling.stop_token_ids = {ToyRank::kMessageEnd};
  return plan;
}

}  // namespace

Limits ToyRank::limits(int sequences, int batched_tokens, int pages) {
  return {.max_model_len = pages * kPageTokens,
          .max_sequences = sequences,
          .max_batched_tokens = batched_tokens,
          .max_outputs = std::min(sequences, batched_tokens),
          .kv_pages = pages,
          .state_slots = sequences};
}

Limits ToyRank::caching_limits(int sequences, int batched_tokens, int pages, int snapshots) {
  Limits caching = limits(sequences, batched_tokens, pages);
  caching.state_slots += snapshots;
  caching.caches_prefixes = true;
  return caching;
}

ToyRank::ToyRank(const Limits& limits)
    : limits_(limits),
      factory_(toy_plan(limits)),
      scheduler_(limits),
      cells_(size_t{1} * limits.kv_pages * kPageTokens),
      states_(limits.state_slots) {}

Sequence& ToyRank::add(std::vector<Token> prompt, int max_tokens) {
  Request request = {.prompt = std::move(prompt), .params = {}};
  request.params.max_tokens = max_tokens;
  request.thinking = {.start = kThink, .end = kThink + 1};
  scheduler_.add(*sequences_.emplace_back(factory_.for_generation(std::move(request))));
  return *sequences_.back();
}

std::vector<int> ToyRank::step(int paced_rows) {
  const bool is_paced = scheduler_.has_interactive_decode();
  scheduler_.schedule(paced_rows, is_paced, step_);
  EXPECT_LE(step_.rows(), limits_.max_batched_tokens);
  EXPECT_LE(step_.outputs(), limits_.max_outputs);
  EXPECT_TRUE(!is_paced || scheduler_.prompt_rows() <= paced_rows);
  check_writes_are_private();
  for (const PageCopy& copy : step_.page_copies) {
    const auto from = cells_.begin() + int64_t{copy.from} * kPageTokens;
    EXPECT_EQ(std::count(from, from + kPageTokens, kSpoiled), 0);
    std::copy_n(from, kPageTokens, cells_.begin() + int64_t{copy.to} * kPageTokens);
  }
  std::vector<int> rows;
  for (const ScheduledSequence& scheduled : scheduler_.batch()) {
    compute(step_.sequences[rows.size()], scheduled);
    rows.push_back(scheduled.rows);
  }
  scheduler_.complete();
  scheduler_.free_finished();
  return rows;
}

// Back ends run a step's sequences in any order, or all at once.
void ToyRank::check_writes_are_private() const {
  std::map<int, int> slot_users;
  std::map<int, int> page_users;
  for (const StepSequence& part : step_.sequences) {
    for (const StateWrite& write : step_.state_writes_of(part)) ++slot_users[write.slot];
    if (part.has_initial_state && part.read_slot != step_.state_writes_of(part).back().slot)
      ++slot_users[part.read_slot];
    for (const int page : step_.pages_of(part)) ++page_users[page];
  }
  for (const StepSequence& part : step_.sequences) {
    for (const StateWrite& write : step_.state_writes_of(part))
      EXPECT_EQ(slot_users[write.slot], 1);
    for (const int page :
         step_.pages_of(part).subspan(step_.positions[part.first_row] / kPageTokens))
      EXPECT_EQ(page_users[page], 1);
  }
}

uint64_t& ToyRank::cell(const StepSequence& part, int position) {
  EXPECT_LT(position / kPageTokens, std::ssize(step_.pages_of(part)));
  return cells_.at(step_.pages_of(part)[position / kPageTokens] * kPageTokens +
                   position % kPageTokens);
}

void ToyRank::compute(const StepSequence& part, const ScheduledSequence& scheduled) {
  Sequence& sequence = *scheduled.sequence;
  uint64_t hash = 0;
  int wrong_cells = 0;
  for (int position = 0; position < sequence.computed; ++position) {
    hash = mix_bits(hash + sequence.tokens[position] + 2);
    wrong_cells += cell(part, position) != hash ? 1 : 0;
  }
  EXPECT_EQ(wrong_cells, 0);
  EXPECT_EQ(part.has_initial_state, sequence.computed > 0);
  EXPECT_TRUE(!limits_.has_state || !part.has_initial_state || states_.at(part.read_slot) == hash);

  auto write = step_.state_writes_of(part).begin();
  const int end = sequence.computed + scheduled.rows;
  for (int position = sequence.computed; position < end; ++position) {
    if (position % kPageTokens == 0) std::fill_n(&cell(part, position), kPageTokens, 0);
    if (sequence.tokens[position] == kPoison) {
      sequence.is_finite = false;
      sequence.finish_reason = FinishReason::kError;
    }
    hash = sequence.finished() ? kSpoiled : mix_bits(hash + sequence.tokens[position] + 2);
    cell(part, position) = hash;
    if (write->position == position) states_.at((write++)->slot) = hash;
  }
  EXPECT_TRUE(write == step_.state_writes_of(part).end());
  if (sequence.finished() || end < sequence.length()) return;
  sequence.tokens.push_back(static_cast<Token>(hash % kMessageEnd));
  if (sequence.length() == sequence.max_length) sequence.finish_reason = FinishReason::kLength;
}

void ToyRank::finish() {
  while (!idle()) ASSERT_FALSE(step().empty());
}

const Sequence& ToyRank::run(std::vector<Token> prompt, int max_tokens) {
  const Sequence& sequence = add(std::move(prompt), max_tokens);
  finish();
  return sequence;
}

EngineStats ToyRank::stats() const {
  EngineStats stats;
  scheduler_.add_stats_to(stats);
  return stats;
}

}  // namespace sluice::test
