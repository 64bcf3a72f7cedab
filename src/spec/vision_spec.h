#pragma once

#include <array>

#include "spec/model_spec.h"

namespace sluice {

inline constexpr int kImageChannels = 3;
inline constexpr int kPatchFrames = 2;
inline constexpr float kVisionNormEps = 1e-6F;

// The mathematics of a vision tower, and what its image processor would give it.
struct VisionSpec {
  int depth = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int patch_size = 0;
  int merge_size = 0;       // a square of this many patches a side becomes one token
  int table_side = 0;       // of the square grid of learned position embeddings
  int out_hidden_size = 0;  // the decoder's
  std::array<float, kImageChannels> mean = {0.5F, 0.5F, 0.5F};
  std::array<float, kImageChannels> deviation = {0.5F, 0.5F, 0.5F};
  int min_pixels = 1 << 16;
  int max_pixels = 1 << 24;

  int patch_values() const { return kImageChannels * patch_size * patch_size; }  // of one frame
  int merged_patches() const { return merge_size * merge_size; }
  int merged_size() const { return merged_patches() * hidden_size; }
  int pixels_per_side() const { return patch_size * merge_size; }  // of a token
  int pixels_per_token() const { return pixels_per_side() * pixels_per_side(); }
  int widest_row() const;
  AttentionSpec attention() const;
};

}  // namespace sluice
