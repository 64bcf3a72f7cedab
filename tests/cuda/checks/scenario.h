#pragma once

// A random hybrid MoE model, and a fixed series of steps to put it through.

#include <string>
#include <vector>

#include "checks/checks.h"
#include "model/decoder.h"

namespace sluice::checks {

Checkpoint scenario_checkpoint(Size size);

// The logits of one kind of step. Tokens are forced, so every device sees the same ones.
struct Phase {
  std::string name;
  std::vector<float> logits;       // [outputs, vocabulary]
  std::vector<Token> next_tokens;  // [outputs]
};

// The model, loaded on a device.
class Scenario {
 public:
  Scenario(const Target& target, Checkpoint checkpoint, Size size, const std::string& quantize,
           const std::string& expert_device = "same");

  // Each run starts its sequences afresh, on the pages and slots that the last one left.
  std::vector<Phase> run();

 private:
  struct Share {
    int sequence;
    int rows;
  };

  void step(const std::vector<Share>& shares, Phase& phase);
  Phase prefill();
  Phase chunked_prefill();
  Phase batched_decode();
  Phase lone_decode();

  Size size_;
  int vocabulary_;
  Backend backend_;
  std::unique_ptr<Decoder> decoder_;
  std::vector<std::vector<int32_t>> pages_;
  std::vector<int> lengths_;
};

// Pooled over a phase, since rounding may swap two near-tied experts at any one position.
struct Distance {
  double relative_l2 = 0;
  double top1_agreement = 0;
  double logprob_error = 0;  // the mean absolute error, at the tokens that follow

  bool within(const Distance& limit) const {
    return relative_l2 <= limit.relative_l2 && top1_agreement >= limit.top1_agreement &&
           logprob_error <= limit.logprob_error;
  }
};

// About twice what transformers itself loses on tiny random Qwen3.5 models when it rounds its
// activations to BF16, or to INT8 per token.
inline constexpr Distance kBf16Limit = {0.04, 0.93, 0.08};
inline constexpr Distance kW8a8Limit = {0.055, 0.90, 0.12};

Distance distance(const Phase& actual, const Phase& expected);

}  // namespace sluice::checks
