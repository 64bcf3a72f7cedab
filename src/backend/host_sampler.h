#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

namespace sluice {

// For a device that only chooses tokens. The host does the rest, and has done it by the time that
// `submit` returns.
class HostSampler : public Sampler {
 public:
  void reserve(int vocab_size, int max_outputs) override;
  void submit(Buffer& logits, const Step& step) final;
  Samples collect() final {
    return {tokens_, logprobs_, std::span(raw_rows_).first(returned_values_)};
  }

 private:
  // One token for each request, from the row of `logits` with its index, which it may overwrite.
  // It waits for queued work.
  virtual void sample(Buffer& logits, std::span<const SamplingMetadata> requests,
                      std::span<Token> tokens) = 0;

  void add_logprobs(std::span<const float> row, Token token, int top_logprobs);

  size_t vocab_size_ = 0;
  std::vector<SamplingMetadata> sampling_;
  std::vector<Token> tokens_;
  std::vector<TokenLogprob> logprobs_;
  std::vector<float> raw_rows_;  // those that are returned, and then those that want logprobs
  size_t returned_values_ = 0;
};

}  // namespace sluice
