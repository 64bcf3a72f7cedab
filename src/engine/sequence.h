#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "sluice/engine.h"
#include "spec/step.h"

namespace sluice {

// One request, from its arrival to its end. All its memory is reserved when it is made.
struct Sequence {
  int length() const { return static_cast<int>(tokens.size()); }
  bool scores() const { return !logits.empty(); }
  bool finished() const { return finish_reason != FinishReason::kNone; }

  // The request.
  int prompt_length = 0;
  int max_length = 0;
  SampleRequest sampling;  // without its draw and history
  uint64_t seed = 0;
  std::vector<Token> stop_tokens;  // sorted
  std::span<float> logits;  // to score the prompt, [prompt_length, vocab], and generate nothing
  std::atomic<bool> cancelled = false;

  // Its progress, which belongs to the thread that steps.
  std::vector<Token> tokens;  // the prompt, then the output
  int computed = 0;           // the tokens that its pages and its state hold
  std::vector<int32_t> pages;
  int32_t slot = -1;
  FinishReason finish_reason = FinishReason::kNone;
  const char* error = "";
};

}  // namespace sluice
