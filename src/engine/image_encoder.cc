#include "engine/image_encoder.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"

namespace sluice {

// Without a limit on the time between tokens, slices still let requests come and be cancelled.
ImageEncoder::ImageEncoder(Backend backend, const VisionWeights& weights, const Plan& plan)
    : tower_(std::move(backend), weights, plan.vision.value()),
      slice_seconds_(plan.limits.inter_token_ms > 0 ? plan.limits.inter_token_ms / 2e3 : 1),
      max_cached_values_(size_t{1} * plan.vision.value().max_tokens() *
                         weights.spec.out_hidden_size) {}

void ImageEncoder::serve(std::span<SequenceImage* const> wanted) {
  if (give_cached(wanted)) return;
  const auto is_in_hand = [&](const SequenceImage* image) { return image->key == key_in_hand_; };
  if (std::ranges::none_of(wanted, is_in_hand)) {
    key_in_hand_ = wanted.front()->key;
    tower_.start(wanted.front()->image);
  }
  const Clock::time_point start = Clock::now();
  std::optional<std::vector<float>> embeddings = tower_.advance();
  while (!embeddings && seconds_since(start) < slice_seconds_) embeddings = tower_.advance();
  if (!embeddings) return;
  ++encoded_images_;
  keep(std::exchange(key_in_hand_, std::nullopt).value(), std::move(*embeddings));
  give_cached(wanted);
}

bool ImageEncoder::give_cached(std::span<SequenceImage* const> wanted) {
  bool gave = false;
  for (SequenceImage* image : wanted) {
    const auto entry = std::ranges::find(cache_, image->key, &Entry::key);
    if (entry == cache_.end()) continue;
    image->embeddings = entry->embeddings;
    cache_.splice(cache_.begin(), cache_, entry);
    gave = true;
  }
  return gave;
}

void ImageEncoder::keep(const Digest& key, std::vector<float> embeddings) {
  cached_values_ += embeddings.size();
  cache_.push_front({key, std::make_shared<const std::vector<float>>(std::move(embeddings))});
  for (; cached_values_ > max_cached_values_; cache_.pop_back())
    cached_values_ -= cache_.back().embeddings->size();
}

}  // namespace sluice
