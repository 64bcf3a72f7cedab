#pragma once

#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

// A distinct token of a sequence's history.
struct Penalty {
  Token token = 0;
  float subtracted = 0;  // after the repetition penalty
};

// A SamplingMetadata in the form that the kernel takes.
struct Draw {
  float sharpness = 0;  // 1 / temperature, or 0 for the best token
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float draw = 0;
  float repetition_penalty = 1;
  const Penalty* penalties = nullptr;
  const TokenBias* biases = nullptr;
  const uint32_t* allowed = nullptr;  // null allows all
  int32_t penalty_count = 0;
  int32_t bias_count = 0;
};

// How many rows are sampled at once. Each needs a row of `candidates`.
int sampling_blocks(const Gpu& gpu, int rows);

void sample(const Gpu& gpu, int rows, const Draw* draws, Rows<float> logits,
            Rows<uint64_t> candidates, Token* tokens);

}  // namespace sluice::cuda
