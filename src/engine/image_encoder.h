#pragma once

#include <list>
#include <optional>
#include <span>

#include "model/vision_tower.h"
#include "scheduler/images.h"

namespace sluice {

// Runs the vision tower between steps, and keeps the embeddings of the latest images.
class ImageEncoder {
 public:
  // The back end must have been made for the `tower_plan`.
  ImageEncoder(Backend backend, const VisionWeights& weights, const Plan& plan);

  // Gives the images the embeddings that are ready, or else works on one for a part of the time
  // that may pass between two tokens.
  void serve(std::span<SequenceImage* const> wanted);
  int64_t encoded_images() const { return encoded_images_; }

 private:
  struct Entry {
    Digest key;
    Embeddings embeddings;
  };

  bool give_cached(std::span<SequenceImage* const> wanted);
  void keep(const Digest& key, std::vector<float> embeddings);

  VisionTower tower_;
  double slice_seconds_;
  std::optional<Digest> key_in_hand_;
  std::list<Entry> cache_;  // the most recently used first
  size_t cached_values_ = 0;
  size_t max_cached_values_;
  int64_t encoded_images_ = 0;
};

}  // namespace sluice
