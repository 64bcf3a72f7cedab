#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "sluice/export.h"

namespace sluice {

// A picture, or two consecutive frames of a video. Copies share the pixels.
class SLUICE_API Image {
 public:
  // `rgb` is [1 or 2 frames, height, width, 3]. Throws RequestError if it has another length.
  Image(int width, int height, std::vector<uint8_t> rgb);

  int width() const { return width_; }
  int height() const { return height_; }
  // A picture is both of its frames.
  std::span<const uint8_t> frame(int index) const;
  // Of the size and the pixels. It is keyed anew in each process, so no one can forge a match.
  uint64_t hash() const { return hash_; }

 private:
  int width_;
  int height_;
  std::shared_ptr<const std::vector<uint8_t>> rgb_;
  uint64_t hash_;
};

// An image in a prompt. It takes the place of a placeholder token for each square of the plan's
// `vision.pixels_per_side`, and the first of those tokens is at `offset`.
struct PromptImage {
  int offset = 0;
  Image image;
};

}  // namespace sluice
