#include "scheduler/sequence_factory.h"

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <utility>

#include "base/dtype.h"
#include "base/host.h"
#include "base/numbers.h"
#include "base/text.h"
#include "scheduler/branch_points.h"

namespace sluice {
namespace {

// Below this, sampling is greedy in effect, and the reciprocal could overflow.
constexpr float kColdestTemperature = 1e-5F;

float within(const char* name, float value, float lowest, float highest) {
  const bool valid = value >= lowest && value <= highest;  // false for NaN
  if (!valid)
    throw RequestError(concat(name, " is ", value, "; it must be from ", lowest, " to ", highest));
  return value;
}

// The bias is far below any other, and far above a grammar's, which may allow only a stop token.
void hold_back_stops(int min_tokens, int max_tokens, Sequence& sequence) {
  constexpr float kAgainst = -1e5F;
  if (min_tokens < 0 || min_tokens > max_tokens)
    throw RequestError(concat("min_tokens is ", min_tokens, "; it must be from 0 to ", max_tokens));
  if (min_tokens == 0) return;
  sequence.min_length = sequence.prompt_length + std::min(min_tokens, sequence.max_length);
  std::map<Token, float> biases;
  for (const auto& [token, bias] : sequence.biases) biases[token] = bias;
  for (const Token token : sequence.stop_tokens) biases[token] = kAgainst;
  for (const auto& [token, bias] : biases) sequence.early_biases.push_back({token, bias});
}

uint64_t random_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace

void SequenceFactory::check_tokens(std::span<const Token> tokens, const char* field) const {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocab_size_) {
      throw RequestError(concat("token id ", tokens[i], " at index ", i, " of ", field,
                                " is out of range; the vocabulary runs from 0 to ",
                                vocab_size_ - 1));
    }
  }
}

std::unique_ptr<Sequence> SequenceFactory::start(std::vector<Token> prompt, int min_output,
                                                 int max_output) const {
  if (prompt.empty()) throw RequestError("the prompt is empty");
  if (std::ssize(prompt) + min_output > max_model_len_) {
    throw RequestError(concat("the prompt is too long: it has ", prompt.size(),
                              " tokens and max_model_len is ", max_model_len_,
                              min_output > 0 ? ", which must leave room for the answer" : ""));
  }
  check_tokens(prompt, "the prompt");
  auto sequence = std::make_unique<Sequence>();
  sequence->prompt_length = static_cast<int>(prompt.size());
  sequence->max_length =
      sequence->prompt_length + std::min(max_output, max_model_len_ - sequence->prompt_length);
  sequence->tokens = std::move(prompt);
  sequence->tokens.reserve(sequence->max_length);
  sequence->pages.reserve(ceil_div(sequence->max_length, kPageTokens));
  return sequence;
}

void SequenceFactory::add_images(std::span<const PromptImage> images, Sequence& sequence) const {
  if (images.empty()) return;
  if (!vision_) throw RequestError("the prompt has an image, but " + vision_reason_);
  sequence.images = SequenceImages(*vision_, images, sequence.cache_salt, sequence.tokens);
}

SamplingSettings SequenceFactory::resolve_sampling(const SamplingParams& params) const {
  const auto resolve = [&](auto field, auto neutral) {
    return (params.*field).value_or((defaults_.*field).value_or(neutral));
  };
  SamplingSettings sampling;
  sampling.temperature = within("temperature", resolve(&SamplingParams::temperature, 0.0F), 0, 100);
  // Whoever shapes the distribution means to draw from it, even if the checkpoint is greedy.
  const bool asks_to_sample = params.top_k || params.top_p || params.min_p;
  if (!params.temperature && sampling.temperature == 0 && asks_to_sample) sampling.temperature = 1;
  if (sampling.temperature < kColdestTemperature) sampling.temperature = 0;

  const int top_k = resolve(&SamplingParams::top_k, 0);
  if (top_k < -1)
    throw RequestError(
        concat("top_k is ", top_k, "; it must be positive, or 0 or -1 for no limit"));
  sampling.top_k = std::max(top_k, 0);
  sampling.top_p = resolve(&SamplingParams::top_p, 1.0F);
  const bool valid_top_p = sampling.top_p > 0 && sampling.top_p <= 1;
  if (!valid_top_p)
    throw RequestError(concat("top_p is ", sampling.top_p, "; it must be above 0 and at most 1"));
  sampling.min_p = within("min_p", resolve(&SamplingParams::min_p, 0.0F), 0, 1);
  sampling.repetition_penalty =
      within("repetition_penalty", resolve(&SamplingParams::repetition_penalty, 1.0F), 0.01F, 100);
  sampling.presence_penalty =
      within("presence_penalty", resolve(&SamplingParams::presence_penalty, 0.0F), -100, 100);
  sampling.frequency_penalty =
      within("frequency_penalty", resolve(&SamplingParams::frequency_penalty, 0.0F), -100, 100);
  return sampling;
}

std::vector<TokenBias> SequenceFactory::resolve_biases(const SamplingParams& params) const {
  std::map<Token, float> given = params.logit_bias;
  given.insert(defaults_.logit_bias.begin(), defaults_.logit_bias.end());
  std::vector<TokenBias> biases;
  for (const auto& [token, bias] : given) {
    if (token < 0 || token >= vocab_size_) {
      throw RequestError(concat("logit_bias has token id ", token,
                                "; the vocabulary runs from 0 to ", vocab_size_ - 1));
    }
    biases.push_back({token, within("logit_bias", bias, -100, 100)});
  }
  return biases;
}

void SequenceFactory::reserve_logprobs(LogprobTable& table, const char* field,
                                       std::optional<int> top_logprobs, int tokens) const {
  if (!top_logprobs) return;
  if (*top_logprobs < 0 || *top_logprobs > kMaxLogprobs)
    throw RequestError(
        concat(field, " is ", *top_logprobs, "; it must be from 0 to ", kMaxLogprobs));
  table.top_logprobs = std::min(*top_logprobs, vocab_size_);
  table.entries.reserve(table.width() * tokens);
}

void SequenceFactory::check_thinking(const Thinking& thinking) const {
  check_tokens(std::array{thinking.start, thinking.end}, "thinking's start and end");
  check_tokens(thinking.before_end, "thinking's before_end");
  if (thinking.budget && *thinking.budget < 0)
    throw RequestError(
        concat("the thinking budget is ", *thinking.budget, "; it must be at least 0"));
}

std::unique_ptr<Sequence> SequenceFactory::for_generation(Request request) const {
  const SamplingParams& params = request.params;
  const int max_tokens = params.max_tokens.value_or(defaults_.max_tokens.value_or(max_model_len_));
  if (max_tokens < 0)
    throw RequestError(concat("max_tokens is ", max_tokens, "; it must not be negative"));
  if (request.thinking) check_thinking(*request.thinking);
  check_tokens(params.stop_token_ids, "stop_token_ids");

  auto sequence = start(std::move(request.prompt), std::min(max_tokens, 1), max_tokens);
  sequence->sampling = resolve_sampling(params);
  sequence->sampling.prompt_length = sequence->prompt_length;
  sequence->seed = params.seed ? *params.seed : random_seed();
  sequence->biases = resolve_biases(params);
  sequence->thinking = request.thinking;
  sequence->priority = request.priority;
  sequence->interactive = request.interactive;
  if (request.guided && max_tokens > 0) sequence->mask.resize(ceil_div(vocab_size_, 32));
  sequence->grammar_triggers = std::move(request.grammar_triggers);
  std::ranges::sort(sequence->grammar_triggers);
  sequence->cache_salt = request.cache_salt;
  add_images(request.images, *sequence);

  if (params.prompt_logprobs) sequence->rows_to_score = sequence->prompt_length - 1;
  reserve_logprobs(sequence->prompt_logprobs, "prompt_logprobs", params.prompt_logprobs,
                   sequence->rows_to_score);
  reserve_logprobs(sequence->output_logprobs, "logprobs", params.logprobs,
                   sequence->max_length - sequence->prompt_length);

  std::vector<Token> ends = params.stop_token_ids;
  std::ranges::copy(defaults_.stop_token_ids, std::back_inserter(ends));
  std::ranges::sort(ends);
  find_branch_points(*sequence, ends, cache_lookahead_);
  sequence->stop_tokens = params.ignore_eos ? params.stop_token_ids : ends;
  std::ranges::sort(sequence->stop_tokens);
  std::erase_if(sequence->stop_tokens, [&](Token token) { return token >= vocab_size_; });
  hold_back_stops(params.min_tokens, max_tokens, *sequence);
  return sequence;
}

std::unique_ptr<Sequence> SequenceFactory::for_scoring(std::vector<Token> tokens,
                                                       std::vector<float>& logits,
                                                       std::span<const PromptImage> images) const {
  auto sequence = start(std::move(tokens), 0, 0);
  add_images(images, *sequence);
  const int64_t count = int64_t{sequence->length()} * vocab_size_;
  const int64_t bytes = count * dtype_bytes(DType::kF32);
  if (const int64_t available = available_memory(); bytes > available) {
    throw RequestError(concat("the logits of ", sequence->length(), " tokens take ",
                              format_bytes(bytes), " and ", format_bytes(available),
                              " is available"));
  }
  logits.resize(count);
  sequence->logits = logits;
  sequence->rows_to_score = sequence->length();
  return sequence;
}

}  // namespace sluice
