#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/sequence.h"

namespace sluice {

// Checks requests against a model, and fills in the checkpoint's defaults. Throws RequestError.
class SequenceFactory {
 public:
  SequenceFactory(int vocab_size, const Limits& limits, SamplingParams defaults)
      : vocab_size_(vocab_size),
        max_model_len_(limits.max_model_len),
        cache_lookahead_(limits.cache_lookahead),
        defaults_(std::move(defaults)) {}

  std::unique_ptr<Sequence> to_generate(Request request) const;
  // Sizes `logits`, which the sequence will fill.
  std::unique_ptr<Sequence> to_score(std::vector<Token> tokens, std::vector<float>& logits) const;

 private:
  std::unique_ptr<Sequence> start(std::vector<Token> prompt, int least_output,
                                  int most_output) const;
  void check_tokens(std::span<const Token> tokens, const char* field) const;
  SampleRequest resolve_sampling(const SamplingParams& params) const;
  std::vector<TokenBias> resolve_biases(const SamplingParams& params) const;
  void reserve_logprobs(LogprobTable& table, const char* field, std::optional<int> alternatives,
                        int tokens) const;
  void check_thinking(const Thinking& thinking) const;

  int vocab_size_;
  int max_model_len_;
  int cache_lookahead_;
  SamplingParams defaults_;
};

}  // namespace sluice
