#pragma once

#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

template <typename T>
struct List {
  const T* items = nullptr;
  int size = 0;
};

// A distinct token of a sequence's history, and how often it is in the output.
struct TokenCount {
  Token token = 0;
  int32_t outputs = 0;
};

struct Filters {
  float sharpness = 0;  // 1 / temperature, or 0 for the best token
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float draw = 0;
};

// A LogitsRequest in the form that the kernel takes.
struct Draw {
  Filters filters;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  List<TokenCount> history;
  List<TokenBias> biases;
  List<uint32_t> allowed;
  List<Token> stop_tokens;
  Token stop_replacement = kNoToken;
  Token forced_token = kNoToken;
  TokenLogprob* logprobs = nullptr;  // [1 + top_logprobs], if they are wanted
  int32_t top_logprobs = kNoLogprobs;
  bool has_pending_token = false;  // which `history` lacks
};

// The draws, their lists, and the tokens and logprobs that come of them are in the host's memory.
struct Sampling {
  int rows = 0;
  const Draw* draws = nullptr;
  Rows<float> logits;
  Token* tokens = nullptr;
  Token* last_tokens = nullptr;  // on the device: the pending tokens, and afterwards the new ones

  // Scratch memory, with a row for each of `sampling_blocks`.
  Rows<uint64_t> candidates;
  Rows<float> copies;
};

int sampling_blocks(const Gpu& gpu, int rows);

void sample(const Gpu& gpu, const Sampling& sampling);

}  // namespace sluice::cuda
