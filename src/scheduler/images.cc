#include "scheduler/images.h"

#include <algorithm>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// Below kNoToken and kPendingToken.
Token image_token(const Image& image, int index) {
  return -3 - static_cast<Token>(image.digest()[index % image.digest().size()] >> 2);
}

// Text goes on from one past the image's greatest position.
int rotary_end(const SequenceImage& image) {
  return image.rotary_position + std::max(image.rows, image.cols);
}

}  // namespace

SequenceImages::SequenceImages(const VisionSpec& spec, std::span<const PromptImage> images,
                               uint64_t salt, std::span<Token> prompt) {
  const int side = spec.pixels_per_side();
  for (const auto& [offset, image] : images) {
    const std::string name =
        concat("image ", images_.size(), ", of ", image.width(), " x ", image.height(), " pixels,");
    if (image.width() % side != 0 || image.height() % side != 0)
      throw RequestError(concat(name, " must have sides that are multiples of ", side));
    if (int64_t{image.width()} * image.height() > spec.max_pixels)
      throw RequestError(concat(name, " is too large: max_image_pixels is ", spec.max_pixels));
    const int rows = image.height() / side;
    const int cols = image.width() / side;
    if (offset < (images_.empty() ? 0 : images_.back().end()) ||
        offset > std::ssize(prompt) - rows * cols) {
      throw RequestError(concat(name, " needs ", rows * cols, " tokens of its own at offset ",
                                offset, ", after any earlier image and within the prompt"));
    }
    images_.push_back({.image = image,
                       .key = sha256(image.digest(), std::as_bytes(std::span(&salt, 1))),
                       .placeholder = prompt[offset],
                       .offset = offset,
                       .rows = rows,
                       .cols = cols,
                       .rotary_position = rotary_position(offset).front()});
    for (int index = 0; index < rows * cols; ++index)
      prompt[offset + index] = image_token(image, index);
  }
}

SequenceImage* SequenceImages::first_missing(int position) {
  const auto found = std::ranges::find_if(images_, [&](const SequenceImage& image) {
    return image.end() > position && !image.embeddings;
  });
  return found == images_.end() ? nullptr : &*found;
}

void SequenceImages::release_before(int position) {
  for (SequenceImage& image : images_) {
    if (image.end() <= position) image.embeddings.reset();
  }
}

void SequenceImages::restore_placeholders(int first_position, std::span<Token> tokens) const {
  for (const SequenceImage& image : images_) {
    const int end = std::min(image.end() - first_position, static_cast<int>(tokens.size()));
    for (int i = std::max(0, image.offset - first_position); i < end; ++i)
      tokens[i] = image.placeholder;
  }
}

RotaryPosition SequenceImages::rotary_position(int position) const {
  const auto later = std::ranges::upper_bound(images_, position, {}, &SequenceImage::offset);
  if (later == images_.begin()) return {position, position, position};
  const SequenceImage& image = *(later - 1);
  if (position >= image.end()) {
    const int text = rotary_end(image) + position - image.end();
    return {text, text, text};
  }
  const int start = image.rotary_position;
  const int index = position - image.offset;
  return {start, start + index / image.cols, start + index % image.cols};
}

void SequenceImages::add_to_step(Step& step, int shift) const {
  if (images_.empty()) return;
  const StepSequence& sequence = step.sequences.back();
  const int position = step.positions[sequence.first_row];
  restore_placeholders(position + shift, std::span(step.tokens).last(sequence.rows));
  for (int row = sequence.first_row; row < step.rows(); ++row)
    step.rotary_positions[row] = rotary_position(step.positions[row]);
  for (const SequenceImage& image : images_) {
    const int first = std::max(image.offset, position);
    const int end = std::min(image.end(), position + sequence.rows);
    if (first >= end || step.pass != Pass::kModel) continue;
    const size_t hidden = image.embeddings->size() / (image.end() - image.offset);
    const size_t rows = end - first;
    step.image_rows.push_back({size_t{0} + sequence.first_row + first - position, rows});
    Slice::appended(
        step.image_embeddings,
        std::span(*image.embeddings).subspan((first - image.offset) * hidden, rows * hidden));
  }
}

}  // namespace sluice
