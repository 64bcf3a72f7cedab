#pragma once

#include <span>
#include <vector>

#include "sluice/image.h"
#include "spec/partition.h"
#include "spec/step.h"
#include "spec/vision_spec.h"

namespace sluice {

// An image as the tower reads it. Its tokens run row by row, and so do the patches within each.
class Patches {
 public:
  Patches(const VisionSpec& spec, Image image);

  int count() const { return rows_ * cols_; }
  RotaryPosition position(int patch) const;
  // Normalised: [patches, channels, height, width].
  std::vector<float> pixels(Range patches, int frame) const;
  // [patches, hidden]: the learned `table`, stretched bilinearly from corner to corner.
  std::vector<float> position_embeddings(Range patches, std::span<const float> table) const;

 private:
  VisionSpec spec_;
  Image image_;
  int rows_;
  int cols_;
};

}  // namespace sluice
