#pragma once

#include <cstdint>
#include <span>

#include "sluice/options.h"

namespace sluice {

// What `sample` gives for logits that are not all finite.
inline constexpr Token kNoToken = -1;

inline constexpr int kNoLogprobs = -1;

// Added to the logit of a token that is not allowed. It is finite, so that a NaN still shows.
inline constexpr float kForbidden = -1e30F;

struct TokenBias {
  Token token = 0;
  float bias = 0;
};

// How to choose a token from one row of logits. In order: penalties, biases, the mask,
// temperature, top-k, top-p, min-p. Ties rank the lower id first. The tokens that remain are laid
// out in id order, each as wide as its probability, and the one under `draw` is chosen.
struct SamplingSettings {
  float temperature = 0;  // 0 takes the best token
  int32_t top_k = 0;      // 0 is off
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float draw = 0;  // in [0, 1)
  int32_t prompt_length = 0;

  bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

struct SamplingMetadata : SamplingSettings {
  std::span<const Token> history;     // with penalties: the prompt, then the output so far
  std::span<const TokenBias> biases;  // of distinct tokens
  std::span<const uint32_t> allowed;  // a bit for each token, the lowest first; empty allows all
};

}  // namespace sluice
