#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/sha256.h"
#include "sluice/image.h"
#include "spec/step.h"
#include "spec/vision_spec.h"

namespace sluice {

using Embeddings = std::shared_ptr<const std::vector<float>>;  // [tokens, hidden]

struct SequenceImage {
  int end() const { return offset + rows * cols; }

  Image image;
  Digest key = {};  // of the pixels and the request's salt
  Token placeholder = 0;
  int offset = 0;
  int rows = 0;  // of tokens
  int cols = 0;
  int rotary_position = 0;     // of its first token
  Embeddings embeddings = {};  // only while its tokens are being computed
};

// The images of one prompt. In the sequence's tokens, each stands as negative numbers that follow
// from its pixels, so the prefix cache tells images apart without knowing of them.
class SequenceImages {
 public:
  SequenceImages() = default;
  // Puts those numbers into `prompt`. Throws RequestError.
  SequenceImages(const VisionSpec& spec, std::span<const PromptImage> images, uint64_t salt,
                 std::span<Token> prompt);

  // The first with tokens at or after `position` that lacks its embeddings, or null.
  SequenceImage* first_missing(int position);
  void release_before(int position);

  // Gives a run of the sequence's tokens their placeholders back.
  void restore_placeholders(int first_position, std::span<Token> tokens) const;
  // Completes the rows of the step's latest sequence, whose tokens lie `shift` past their
  // positions. Only the model gets embeddings; the MTP head makes do with the placeholders.
  void add_to_step(Step& step, int shift = 0) const;

 private:
  RotaryPosition rotary_position(int position) const;

  std::vector<SequenceImage> images_;
};

}  // namespace sluice
