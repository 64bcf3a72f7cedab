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
  return position == sequence.length() - 1 && sequence.length() < sequence.max_length;
}

void wish_to_sample(const Sequence& sequence, SampleRequest& sample, RowWish& wish) {
  sample = sequence.sampling;
  sample.draw = uniform_draw(sequence.seed, sequence.length());
  sample.history = sequence.tokens;
  sample.biases = sequence.biases;
  if (sequence.needs_mask()) sample.allowed = sequence.mask;
  wish.alternatives = sequence.output_logprobs.alternatives;
  if (!sequence.thinking || !sequence.thinking->open) return;
  if (sequence.thinking->budget == 0) wish.given = sequence.thinking->end;
  // A guided request has been promised an answer.
  if (!sequence.mask.empty()) {
    wish.stops = sequence.stop_tokens;
    wish.for_stop = sequence.thinking->end;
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

void append_token(Sequence& sequence, Token token) {
  if (sequence.needs_mask()) sequence.has_mask = false;
  if (sequence.thinking)
    follow_thinking(*sequence.thinking, token, sequence.length() == sequence.prompt_length);
  sequence.tokens.push_back(token);
  if (std::ranges::binary_search(sequence.stop_tokens, token)) {
    sequence.finish_reason = FinishReason::kStop;
  } else if (sequence.length() == sequence.max_length) {
    sequence.finish_reason = FinishReason::kLength;
  }
}

template <typename T>
std::span<const T> take_front(std::span<const T>& values, size_t count) {
  const std::span<const T> front = values.first(count);
  values = values.subspan(count);
  return front;
}

// Takes the row's readings off the front.
void deliver_row(Sequence& sequence, int position, const RowWish& wish, Readings& readings,
                 size_t vocab_size) {
  const Token token = take_front(readings.tokens, 1).front();
  const auto logprobs = take_front(readings.logprobs, wish.alternatives + 1);
  const auto whole_row = take_front(readings.whole_rows, wish.whole ? vocab_size : 0);
  if (token == kNoToken) {
    sequence.finish_reason = FinishReason::kError;
    sequence.error = "the model's logits are not finite; its weights may be damaged";
  }
  if (sequence.finished()) return;

  if (is_sampled(sequence, position)) {
    std::ranges::copy(logprobs, std::back_inserter(sequence.output_logprobs.entries));
    return append_token(sequence, token);
  }
  if (is_scored(sequence, position)) {
    std::ranges::copy(logprobs, std::back_inserter(sequence.prompt_logprobs.entries));
    if (wish.whole) std::ranges::copy(whole_row, &sequence.logits[position * vocab_size]);
    ++sequence.scored;
  }
  if (position == sequence.max_length - 1) sequence.finish_reason = FinishReason::kLength;
}

}  // namespace

void list_wishes(std::span<const Scheduled> shares, Wishes& wishes) {
  wishes.samples.clear();
  wishes.rows.clear();
  for (const auto& [sequence, rows, outputs] : shares) {
    const int end = sequence->computed + rows;
    for (int position = end - outputs; position < end; ++position) {
      SampleRequest& sample = wishes.samples.emplace_back();
      RowWish& wish = wishes.rows.emplace_back();
      if (is_sampled(*sequence, position)) {
        wish_to_sample(*sequence, sample, wish);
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
  for (const auto& [sequence, rows, outputs] : shares) {
    const int length = sequence->length();
    const int end = sequence->computed + rows;
    for (int position = end - outputs; position < end; ++position)
      deliver_row(*sequence, position, *wish++, readings, vocab_size);
    added += sequence->length() - length;
  }
  return added;
}

}  // namespace sluice
