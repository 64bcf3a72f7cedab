#pragma once

// What a rank takes from a step's logits: tokens, logprobs, and sometimes whole rows.

#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/sequence.h"

namespace sluice {

// What is wanted of one row, besides a sample.
struct RowWish {
  Token given = kNoToken;     // takes the sample's place: the prompt's next token, or a forced one
  Token for_stop = kNoToken;  // takes the place of a sample that is one of `stops`
  std::span<const Token> stops;  // sorted
  int alternatives = kNoLogprobs;
  bool whole = false;
};

// An entry of each for every output of a step.
struct Wishes {
  void reserve(int outputs) {
    samples.reserve(outputs);
    rows.reserve(outputs);
  }
  void clear() {
    samples.clear();
    rows.clear();
  }

  std::vector<SampleRequest> samples;
  std::vector<RowWish> rows;
};

// In the order of the outputs.
struct Readings {
  std::span<const Token> tokens;           // kNoToken for a row that is not finite
  std::span<const TokenLogprob> logprobs;  // for each row that wants them, 1 + alternatives
  std::span<const float> whole_rows;
};

class Readout {
 public:
  Readout(int max_outputs, int vocab_size);

  // The result lasts until the next call.
  Readings read(Backend& backend, Buffer& logits, const Wishes& wishes);

 private:
  void add_logprobs(std::span<const float> row, Token token, int alternatives);

  size_t vocab_size_;
  std::vector<Token> tokens_;
  std::vector<TokenLogprob> logprobs_;
  std::vector<float> raw_rows_;  // the whole rows, and then those that want logprobs
};

}  // namespace sluice
