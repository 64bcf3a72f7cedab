#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sluice/options.h"

namespace sluice {

// Tokens per KV page. Attention walks keys a page at a time, whatever the batch.
inline constexpr int kPageTokens = 64;

// The CPU rewrites a recurrent state once in this many tokens, and keeps their updates until then.
inline constexpr int kDeltaWindowTokens = 8;

// Save a sequence's convolution and recurrent state, as it stands after the token at `position`.
struct StateWrite {
  int32_t position = 0;
  int32_t slot = 0;
};

struct StepSequence {
  int32_t first_row = 0;  // its tokens are consecutive rows, at consecutive positions
  int32_t rows = 0;
  std::span<const int32_t> pages;  // entry i holds positions from i * kPageTokens
  bool has_initial_state = false;  // if not, the state starts at zero whatever `read_slot` holds
  int32_t read_slot = 0;
  // In order of position, in distinct slots. The last one is for the sequence's last row.
  std::span<const StateWrite> state_writes;
};

// Lets a sequence go on from the middle of another's page. The copy's later tokens are finite.
struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// What a step runs through. The last three are the MTP head, which shares the model's page numbers.
enum class Pass {
  kModel,
  kDraftKeys,   // only to write its keys and values; it has no outputs
  kFirstDraft,  // from the hidden states of the latest kModel pass
  kLaterDraft,  // from those of the draft pass before it
};

// One pass through the model: a flat, ragged batch. Prefill and decode differ only in `rows`.
struct Step {
  Pass pass = Pass::kModel;
  std::vector<Token> tokens;
  std::vector<int32_t> positions;
  std::vector<StepSequence> sequences;
  std::vector<int32_t> output_rows;   // the rows that want logits, ascending
  std::vector<PageCopy> page_copies;  // made in this order, before the pass
  std::vector<int32_t> carried_rows;  // for the head: each row's source in the earlier pass
  int most_rows = 0;  // of any rank in this step, all of which take it, even with no rows

  int rows() const { return static_cast<int>(tokens.size()); }
  int outputs() const { return static_cast<int>(output_rows.size()); }

  void reserve(int max_rows, int max_sequences) {
    for (auto* per_row : {&tokens, &positions, &output_rows, &carried_rows})
      per_row->reserve(max_rows);
    sequences.reserve(max_sequences);
    page_copies.reserve(max_sequences);
  }
  void clear() {
    for (auto* per_row : {&tokens, &positions, &output_rows, &carried_rows}) per_row->clear();
    sequences.clear();
    page_copies.clear();
  }
};

// What `sample` gives for logits that are not all finite.
inline constexpr Token kNoToken = -1;

// Added to the logit of a token that is not allowed. It is finite, so that a NaN still shows.
inline constexpr float kForbidden = -1e30F;

struct TokenBias {
  Token token = 0;
  float bias = 0;
};

// How to choose a token from one row of logits. In order: penalties, biases, the mask,
// temperature, top-k, top-p, min-p. Ties rank the lower id first. The tokens that remain are laid
// out in id order, each as wide as its probability, and the one under `draw` is chosen.
struct SampleRequest {
  float temperature = 0;  // 0 takes the best token
  int32_t top_k = 0;      // 0 is off
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float draw = 0;                  // in [0, 1)
  std::span<const Token> history;  // the prompt, then the output so far
  int32_t prompt_length = 0;
  std::span<const TokenBias> biases;  // of distinct tokens
  std::span<const uint32_t> allowed;  // a bit for each token, the lowest first; empty allows all

  bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

}  // namespace sluice
