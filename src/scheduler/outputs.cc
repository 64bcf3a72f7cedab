#include "scheduler/outputs.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice {
namespace {

// A pure function, so that a sequence's draws owe nothing to its batch mates or its history.
float uniform_draw(uint64_t seed, int position) {
  return static_cast<float>(mix_bits(mix_bits(seed) + position) >> 40) * 0x1p-24F;
}

bool is_scored(const Sequence& sequence, int position) {
  return position >= sequence.scored && position < sequence.rows_to_score;
}

bool is_sampled(const Sequence& sequence, int position) {
  return position >= sequence.length() - 1 && position + 1 < sequence.max_length;
}

void steer_thinking(const Sequence& sequence, int position, Step& step, LogitsRequest& request) {
  const Thinking& thinking = sequence.thinking.value();
  const int drafts_before = position + 1 - sequence.length();
  if (thinking.budget && drafts_before >= *thinking.budget) {
    const int past_budget = drafts_before - *thinking.budget;
    const bool is_end = past_budget >= std::ssize(thinking.before_end);
    request.forced_token = is_end ? thinking.end : thinking.before_end[past_budget];
  }
  // A guided request has been promised an answer.
  if (!sequence.mask.empty()) {
    request.stop_tokens = Slice::appended(step.token_lists, sequence.stop_tokens);
    request.stop_replacement = thinking.end;
  }
}

void follow_thinking(Thinking& thinking, Token token, bool is_first) {
  if (!thinking.open) {
    thinking.open = is_first && token == thinking.start;
  } else if (token == thinking.end) {
    thinking.open = false;
  } else if (thinking.budget) {
    --*thinking.budget;
  }
}

// Returns whether it was drafted.
bool append_token(Sequence& sequence, Token token) {
  if (sequence.needs_mask()) sequence.has_mask = false;
  if (sequence.is_trigger(token)) sequence.allows_any = false;
  if (sequence.thinking)
    follow_thinking(*sequence.thinking, token, sequence.length() == sequence.prompt_length);
  const bool was_drafted = sequence.drafted > 0 && sequence.tokens[sequence.length()] == token;
  if (was_drafted) {
    --sequence.drafted;
  } else {
    sequence.truncate_drafts(0);
    sequence.tokens.push_back(token);
  }
  if (std::ranges::binary_search(sequence.stop_tokens, token)) {
    sequence.finish_reason = FinishReason::kStop;
  } else if (sequence.length() == sequence.max_length) {
    sequence.finish_reason = FinishReason::kLength;
  }
  return was_drafted;
}

template <typename T>
std::span<const T> take_front(std::span<const T>& values, size_t count) {
  const std::span<const T> front = values.first(count);
  values = values.subspan(count);
  return front;
}

Samples take_row(Samples& samples, const LogitsRequest& request, size_t vocab_size) {
  return {take_front(samples.tokens, 1), take_front(samples.logprobs, request.top_logprobs + 1),
          take_front(samples.logits, request.returns_logits ? vocab_size : 0)};
}

// Returns whether the next row is of use.
bool process_row(Sequence& sequence, int position, const Samples& row) {
  const Token token = row.tokens.front();
  if (token == kNoToken) sequence.is_finite = false;
  if (sequence.finished()) return false;
  if (!sequence.is_finite) {
    sequence.finish_reason = FinishReason::kError;
    sequence.error = "the model's logits are not finite; its weights may be damaged";
    return false;
  }

  if (is_sampled(sequence, position)) {
    std::ranges::copy(row.logprobs, std::back_inserter(sequence.output_logprobs.entries));
    return append_token(sequence, token) && !sequence.finished();
  }
  if (is_scored(sequence, position)) {
    std::ranges::copy(row.logprobs, std::back_inserter(sequence.prompt_logprobs.entries));
    std::ranges::copy(row.logits, sequence.logits.data() + position * row.logits.size());
    ++sequence.scored;
  }
  if (position == sequence.max_length - 1) sequence.finish_reason = FinishReason::kLength;
  return true;
}

}  // namespace

LogitsRequest& request_sample(const Sequence& sequence, int position, Step& step) {
  const bool is_early = position + 1 < sequence.min_length;
  SamplingMetadata sampling = {
      sequence.sampling, {}, is_early ? sequence.early_biases : sequence.biases, {}};
  sampling.draw = uniform_draw(sequence.seed, position + 1);
  if (sampling.has_penalties()) sampling.history = std::span(sequence.tokens).first(position + 1);
  // The MTP head drafts before the grammar has seen the latest token.
  if (sequence.needs_mask() && step.pass == Pass::kModel)
    sampling.allowed = sequence.mask_after(position + 1 - sequence.length());
  LogitsRequest& request = step.add_logits_request(sampling);
  sequence.images.restore_placeholders(0, std::span(step.token_lists).last(request.history.size));
  return request;
}

void request_logits(const ScheduledSequence& scheduled, Step& step) {
  const Sequence& sequence = *scheduled.sequence;
  const int end = sequence.computed + scheduled.rows;
  for (int position = end - scheduled.outputs; position < end; ++position) {
    step.output_rows.push_back(step.rows() - (end - position));
    if (is_sampled(sequence, position)) {
      LogitsRequest& request = request_sample(sequence, position, step);
      request.top_logprobs = sequence.output_logprobs.top_logprobs;
      if (sequence.is_thinking()) steer_thinking(sequence, position, step, request);
      continue;
    }
    LogitsRequest& request = step.logits_requests.emplace_back();
    if (!is_scored(sequence, position)) continue;
    request.returns_logits = !sequence.logits.empty();
    request.top_logprobs = sequence.prompt_logprobs.top_logprobs;
    if (request.returns_logits) continue;
    request.forced_token = sequence.tokens[position + 1];
    sequence.images.restore_placeholders(position + 1, {&request.forced_token, 1});
  }
}

void request_logits_ahead(const Sequence& sequence, Step& step) {
  step.output_rows.push_back(step.rows() - 1);
  LogitsRequest& request = request_sample(sequence, sequence.length() - 1, step);
  request.sampling.draw = uniform_draw(sequence.seed, sequence.length() + 1);
  request.top_logprobs = sequence.output_logprobs.top_logprobs;
  if (!request.sampling.has_penalties()) return;
  step.token_lists.push_back(kPendingToken);
  ++request.history.size;
}

int process_samples(std::span<const ScheduledSequence> batch, const Step& step, Samples samples,
                    int vocab_size) {
  int added = 0;
  auto request = step.logits_requests.begin();
  for (const ScheduledSequence& scheduled : batch) {
    Sequence& sequence = *scheduled.sequence;
    const int length = sequence.length();
    const int end = sequence.computed + scheduled.rows;
    bool of_use = true;
    for (int position = end - scheduled.outputs; position < end; ++position) {
      const Samples row = take_row(samples, *request++, vocab_size);
      of_use = of_use && process_row(sequence, position, row);
    }
    sequence.truncate_drafts(0);
    added += sequence.length() - length;
  }
  return added;
}

}  // namespace sluice
