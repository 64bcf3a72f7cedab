#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "spec/sampling.h"

namespace sluice {

// Tokens per KV page, unless a device's profile has another size. Attention walks keys a page at a
// time, whatever the batch.
inline constexpr int kPageTokens = 64;

// The CPU rewrites a recurrent state once in this many tokens, and keeps their updates until then.
inline constexpr int kDeltaWindowTokens = 8;

// In a step that runs ahead, the token of row i and the end of its history: whatever the device
// samples for output i of the step before.
inline constexpr Token kPendingToken = -2;

enum class CacheKind { kPage, kStateSlot };

// Time, height and width. For text, all three are equal.
using RotaryPosition = std::array<int32_t, 3>;

// A run of one of a step's arrays.
struct Slice {
  template <typename T>
  static Slice appended(std::vector<T>& array, std::span<const std::type_identity_t<T>> values) {
    array.insert(array.end(), values.begin(), values.end());
    return {array.size() - values.size(), values.size()};
  }
  template <typename T>
  std::span<const T> of(const std::vector<T>& array) const {
    return std::span(array).subspan(first, size);
  }

  size_t first = 0;
  size_t size = 0;
};

// Save a sequence's convolution and recurrent state, as it stands after the token at `position`.
struct StateWrite {
  int32_t position = 0;
  int32_t slot = 0;
};

struct StepSequence {
  int32_t first_row = 0;  // its tokens are consecutive rows, at consecutive positions
  int32_t rows = 0;
  bool has_initial_state = false;  // if not, the state starts at zero whatever `read_slot` holds
  int32_t read_slot = 0;
  Slice pages;
  Slice state_writes;
  Slice previous_tokens = {};  // the last few before its rows, for n-grams
};

// Lets a sequence go on from the middle of another's page. The copy's later tokens are finite.
struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// What is wanted of one row of logits.
struct LogitsRequest {
  SamplingSettings sampling;
  Slice history, biases, allowed;  // see SamplingMetadata
  Token forced_token = kNoToken;   // takes the sample's place, as the prompt's next token does
  Slice stop_tokens;               // sorted; a sample among them becomes `stop_replacement`
  Token stop_replacement = kNoToken;
  int top_logprobs = kNoLogprobs;
  bool returns_logits = false;
};

// What a step runs through. The last three are the MTP head, which shares the model's page numbers.
enum class Pass {
  kModel,
  kDraftKeys,   // only to write its keys and values; it has no outputs
  kFirstDraft,  // from the hidden states of the latest kModel pass
  kLaterDraft,  // from those of the draft pass before it
};

// One group's forward pass: a flat, ragged batch, in which prefill and decode differ only in
// length. It refers to nothing outside itself, so it can be copied, queued or sent.
struct Step {
  int rows() const { return static_cast<int>(tokens.size()); }
  int outputs() const { return static_cast<int>(output_rows.size()); }
  int last_key(int row) const { return stored_keys > 0 ? stored_keys - 1 : positions[row]; }
  const StepSequence& sequence_of(int row) const {
    return *(std::ranges::upper_bound(sequences, row, {}, &StepSequence::first_row) - 1);
  }
  // Entry i holds positions from i times the size of a page.
  std::span<const int32_t> pages_of(const StepSequence& sequence) const {
    return sequence.pages.of(page_tables);
  }
  // In order of position, in distinct slots. The last one is for the sequence's last row.
  std::span<const StateWrite> state_writes_of(const StepSequence& sequence) const {
    return sequence.state_writes.of(state_writes);
  }

  SamplingMetadata sampling_of(const LogitsRequest& request) const {
    return {request.sampling, request.history.of(token_lists), request.biases.of(biases),
            request.allowed.of(masks)};
  }

  void add_sequence(std::span<const Token> row_tokens, int first_position,
                    std::span<const int32_t> pages, int32_t read_slot = 0,
                    std::span<const StateWrite> writes = {}) {
    sequences.push_back({rows(), static_cast<int32_t>(row_tokens.size()), first_position > 0,
                         read_slot, Slice::appended(page_tables, pages),
                         Slice::appended(state_writes, writes)});
    for (const Token token : row_tokens) {
      tokens.push_back(token);
      positions.push_back(first_position);
      rotary_positions.push_back({first_position, first_position, first_position});
      ++first_position;
    }
  }

  LogitsRequest& add_logits_request(const SamplingMetadata& sampling) {
    LogitsRequest& request = logits_requests.emplace_back();
    request.sampling = static_cast<const SamplingSettings&>(sampling);
    request.history = Slice::appended(token_lists, sampling.history);
    request.biases = Slice::appended(biases, sampling.biases);
    request.allowed = Slice::appended(masks, sampling.allowed);
    return request;
  }

  // Calls visit(array) for each array of `step`, const or not.
  static void for_each_array(auto& step, auto visit) {
    [&](auto&... arrays) {
      (visit(arrays), ...);
    }(step.tokens, step.positions, step.rotary_positions, step.hidden_rows, step.sequences,
      step.page_copies, step.output_rows, step.logits_requests, step.page_tables, step.state_writes,
      step.token_lists, step.biases, step.masks, step.image_rows, step.image_embeddings,
      step.previous_tokens);
  }
  void clear() {
    for_each_array(*this, [](auto& array) { array.clear(); });
  }

  Pass pass = Pass::kModel;
  // The most tokens that any rank sends to experts. All ranks take the step, even with no rows.
  int max_rank_rows = 0;

  int draft_vocabulary = INT32_MAX;  // the MTP head need not score the tokens from this one on

  // If not 0, attention is not causal: it stores nothing, and every row sees this many stored keys.
  int stored_keys = 0;

  // For each row.
  std::vector<Token> tokens;
  std::vector<int32_t> positions;  // in the cache
  std::vector<RotaryPosition> rotary_positions;
  std::vector<int32_t> hidden_rows;  // for the MTP head: the source row in the earlier pass

  std::vector<StepSequence> sequences;
  std::vector<PageCopy> page_copies;           // made in this order, before the pass
  std::vector<int32_t> output_rows;            // the rows that want logits, ascending
  std::vector<LogitsRequest> logits_requests;  // for each of those
  std::vector<Slice> image_rows;               // runs of rows whose tokens are only placeholders
  std::vector<float> image_embeddings;         // [those rows, hidden]

  // What the slices index.
  std::vector<int32_t> page_tables;
  std::vector<StateWrite> state_writes;
  std::vector<Token> token_lists;  // histories and stop tokens
  std::vector<TokenBias> biases;
  std::vector<uint32_t> masks;
  std::vector<Token> previous_tokens;
};

// What a step gives, in the order of its outputs.
struct Samples {
  std::span<const Token> tokens;           // kNoToken for a row that is not finite
  std::span<const TokenLogprob> logprobs;  // for each row that wants them, 1 + top_logprobs
  std::span<const float> logits;           // the rows that were asked for
};

}  // namespace sluice
