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
        defaults_(plan.sampling) {
    if (plan.vision) vision_ = plan.vision->spec;
    if (plan.reasons.contains("vision.enabled")) vision_reason_ = plan.reasons.at("vision.enabled");
  }

  std::unique_ptr<Sequence> for_generation(Request request) const;
  // Sizes `logits`, which the sequence will fill.
  std::unique_ptr<Sequence> for_scoring(std::vector<Token> tokens, std::vector<float>& logits,
                                        std::span<const PromptImage> images = {}) const;

 private:
  std::unique_ptr<Sequence> start(std::vector<Token> prompt, int min_output, int max_output) const;
  void add_images(std::span<const PromptImage> images, Sequence& sequence) const;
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
  std::optional<VisionSpec> vision_;
  std::string vision_reason_;
};

}  // namespace sluice
