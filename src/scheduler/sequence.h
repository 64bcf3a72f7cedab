#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/clock.h"
#include "cache/prefix_cache.h"
#include "scheduler/draft_budget.h"
#include "scheduler/images.h"
#include "scheduler/lost_steps.h"
#include "sluice/engine.h"
#include "spec/step.h"

namespace sluice {

// The logprobs of some tokens: for each, its own and then those of the best `top_logprobs`.
struct LogprobTable {
  bool wanted() const { return top_logprobs != kNoLogprobs; }
  size_t width() const { return top_logprobs + 1; }

  int top_logprobs = kNoLogprobs;
  std::vector<TokenLogprob> entries;
};

// One request, from its arrival to its end. But for the embeddings of images, all its memory is
// reserved when it is made.
struct Sequence : SequenceCache {
  bool finished() const { return finish_reason != FinishReason::kNone; }
  // Between steps. Finishes it if it has been cancelled, and returns whether it can be freed.
  bool settle() {
    if (is_in_flight) return false;
    if (cancelled && !finished()) finish_reason = FinishReason::kCancelled;
    return finished();
  }
  int pending() const { return length() - computed; }
  // The first position whose logits are still wanted.
  int first_output() const { return scored < rows_to_score ? scored : length() - 1; }
  bool is_thinking() const { return thinking && thinking->open; }
  bool needs_mask() const { return !mask.empty() && !allows_any && !is_thinking(); }
  bool awaits_mask() const { return needs_mask() && !has_mask; }
  // For the token after that many drafts.
  std::span<const uint32_t> mask_after(size_t drafts) const {
    if (drafts == 0) return mask;
    return std::span(draft_masks).subspan((drafts - 1) * mask.size(), mask.size());
  }
  bool is_trigger(Token token) const { return std::ranges::binary_search(grammar_triggers, token); }

  // The request.
  Clock::time_point arrival = Clock::now();
  int prompt_length = 0;
  int max_length = 0;
  SamplingSettings sampling;  // without its draw
  std::vector<TokenBias> biases;
  int min_length = 0;
  std::vector<TokenBias> early_biases;  // until that length: these, and against the stop tokens
  int priority = 0;
  uint64_t seed = 0;
  std::vector<Token> stop_tokens;       // sorted
  std::vector<Token> grammar_triggers;  // sorted
  bool interactive = false;
  int rows_to_score = 0;    // the prompt's first rows, for `logits` or `prompt_logprobs`
  std::span<float> logits;  // [prompt_length, vocab], if wanted

  // What other threads set.
  std::atomic<bool> cancelled = false;
  std::vector<uint32_t> mask;         // empty unless guided; written only while `has_mask` is false
  std::vector<Token> guided_drafts;   // these two likewise: what the grammar allows next,
  std::vector<uint32_t> draft_masks;  // and the mask after each of those
  std::atomic<bool> has_mask = false;
  std::atomic<bool> allows_any = false;  // up to a trigger

  // Its progress, which belongs to the thread that steps. `tokens` is the prompt, then the output.
  std::vector<BranchPoint> branch_points;  // in order of length
  std::optional<Thinking> thinking;        // `open` and `budget` as they stand
  SequenceImages images;
  Acceptance acceptance;
  LostSteps lost_steps;
  int scored = 0;
  LogprobTable prompt_logprobs;
  LogprobTable output_logprobs;
  bool has_started = false;
  bool is_in_flight = false;  // a running step has a row for it, so it must stay even if finished
  bool is_finite = true;      // if not, its last step must not be cached
  int cached_tokens = 0;      // these three, when it first started
  int matched_tokens = 0;
  double queue_seconds = 0;
  // How many run of the sequences that were submitted together, which share this count.
  std::shared_ptr<int> running_siblings = std::make_shared<int>(0);
  FinishReason finish_reason = FinishReason::kNone;
  const char* error = "";
};

}  // namespace sluice
