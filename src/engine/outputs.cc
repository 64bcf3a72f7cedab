#include "engine/outputs.h"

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

void wish_to_sample(const Sequence& sequence, int position, RowWish& wish) {
  wish.alternatives = sequence.output_logprobs.alternatives;
  if (!sequence.thinking || !sequence.thinking->open) return;
  const Thinking& thinking = *sequence.thinking;
  const int drafts_before = position + 1 - sequence.length();
  if (thinking.budget && drafts_before >= *thinking.budget) {
    const int past_budget = drafts_before - *thinking.budget;
    const bool is_end = past_budget >= std::ssize(thinking.before_end);
    wish.given = is_end ? thinking.end : thinking.before_end[past_budget];
  }
  // A guided request has been promised an answer.
  if (!sequence.mask.empty()) {
    wish.stops = sequence.stop_tokens;
    wish.for_stop = thinking.end;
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
    sequence.keep_drafts(0);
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

Readings take_row(Readings& readings, const RowWish& wish, size_t vocab_size) {
  return {take_front(readings.tokens, 1), take_front(readings.logprobs, wish.alternatives + 1),
          take_front(readings.whole_rows, wish.whole ? vocab_size : 0)};
}

// Returns whether the next row is of use.
bool deliver_row(Sequence& sequence, int position, const Readings& row) {
  const Token token = row.tokens.front();
  if (token == kNoToken) {
    sequence.finish_reason = FinishReason::kError;
    sequence.error = "the model's logits are not finite; its weights may be damaged";
  }
  if (sequence.finished()) return false;

  if (is_sampled(sequence, position)) {
    std::ranges::copy(row.logprobs, std::back_inserter(sequence.output_logprobs.entries));
    return append_token(sequence, token) && !sequence.finished();
  }
  if (is_scored(sequence, position)) {
    std::ranges::copy(row.logprobs, std::back_inserter(sequence.prompt_logprobs.entries));
    std::ranges::copy(row.whole_rows, sequence.logits.data() + position * row.whole_rows.size());
    ++sequence.scored;
  }
  if (position == sequence.max_length - 1) sequence.finish_reason = FinishReason::kLength;
  return true;
}

}  // namespace

SampleRequest sample_request_at(const Sequence& sequence, int position) {
  SampleRequest sample = sequence.sampling;
  sample.draw = uniform_draw(sequence.seed, position + 1);
  sample.history = std::span(sequence.tokens).first(position + 1);
  sample.biases = sequence.biases;
  if (sequence.needs_mask()) sample.allowed = sequence.mask;
  return sample;
}

void list_wishes(std::span<const Scheduled> shares, Wishes& wishes) {
  wishes.clear();
  for (const auto& [sequence, rows, outputs, drafts] : shares) {
    const int end = sequence->computed + rows;
    for (int position = end - outputs; position < end; ++position) {
      SampleRequest& sample = wishes.samples.emplace_back();
      RowWish& wish = wishes.rows.emplace_back();
      if (is_sampled(*sequence, position)) {
        sample = sample_request_at(*sequence, position);
        wish_to_sample(*sequence, position, wish);
      } else if (is_scored(*sequence, position)) {
        wish.whole = !sequence->logits.empty();
        wish.alternatives = sequence->prompt_logprobs.alternatives;
        if (!wish.whole) wish.given = sequence->tokens[position + 1];
      }
    }
  }
}

int deliver(std::span<const Scheduled> shares, const Wishes& wishes, Readings readings,
            int vocab_size) {
  int added = 0;
  auto wish = wishes.rows.begin();
  for (const auto& [sequence, rows, outputs, drafts] : shares) {
    const int length = sequence->length();
    const int end = sequence->computed + rows;
    bool of_use = true;
    for (int position = end - outputs; position < end; ++position) {
      const Readings row = take_row(readings, *wish++, vocab_size);
      of_use = of_use && deliver_row(*sequence, position, row);
    }
    sequence->keep_drafts(0);
    added += sequence->length() - length;
  }
  return added;
}

}  // namespace sluice
