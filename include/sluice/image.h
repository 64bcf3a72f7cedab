#pragma once

#include <array>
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
  // Of the size and the pixels, by SHA-256.
  const std::array<uint32_t, 8>& digest() const { return digest_; }

 private:
  int width_;
  int height_;
  std::shared_ptr<const std::vector<uint8_t>> rgb_;
  std::array<uint32_t, 8> digest_;
};

// An image in a prompt. It takes the place of a placeholder token for each square of the plan's
// `vision.pixels_per_side`, and the first of those tokens is at `offset`.
struct PromptImage {
  int offset = 0;
  Image image;
};

}  // namespace sluice
