#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/decoder.h"

namespace sluice {

// The model on one rank's device: runs a step, and takes from its logits what the step asks for.
class ModelRunner {
 public:
  // The back end must have been made for this plan.
  ModelRunner(Checkpoint checkpoint, const Plan& plan, Backend backend,
              const LoadProgress& progress = {});

  // It may only queue the work.
  void forward(const Step& step) { logits_ = &decoder_.forward(step); }
  // Of the same step. The samples last until the next call.
  Samples sample(const Step& step);

  const Backend& backend() const { return backend_; }
  const Decoder& decoder() const { return decoder_; }

 private:
  void add_logprobs(std::span<const float> row, Token token, int top_logprobs);

  size_t vocab_size_;
  Backend backend_;
  Decoder decoder_;
  Buffer* logits_ = nullptr;
  std::vector<SamplingMetadata> sampling_;
  std::vector<Token> tokens_;
  std::vector<TokenLogprob> logprobs_;
  std::vector<float> raw_rows_;  // those that are returned, and then those that want logprobs
};

}  // namespace sluice
