#pragma once

#include <memory>
#include <span>
#include <vector>

#include "scheduler/sequence.h"

namespace sluice {

// Checks requests against a model, and fills in the checkpoint's defaults. Throws RequestError.
class SequenceFactory {
 public:
  explicit SequenceFactory(const Plan& plan)
      : vocab_size_(plan.vocab_size),
        max_model_len_(plan.limits.max_model_len),
        cache_lookahead_(plan.limits.cache_lookahead),
        defaults_(plan.sampling) {}

  std::unique_ptr<Sequence> for_generation(Request request) const;
  // Sizes `logits`, which the sequence will fill.
  std::unique_ptr<Sequence> for_scoring(std::vector<Token> tokens,
                                        std::vector<float>& logits) const;

 private:
  std::unique_ptr<Sequence> start(std::vector<Token> prompt, int min_output, int max_output) const;
  void check_tokens(std::span<const Token> tokens, const char* field) const;
  SamplingSettings resolve_sampling(const SamplingParams& params) const;
  std::vector<TokenBias> resolve_biases(const SamplingParams& params) const;
  void reserve_logprobs(LogprobTable& table, const char* field, std::optional<int> top_logprobs,
                        int tokens) const;
  void check_thinking(const Thinking& thinking) const;

  int vocab_size_;
  int max_model_len_;
  int cache_lookahead_;
  SamplingParams defaults_;
};

}  // namespace sluice
