#include "spec/model_spec.h"

#include <algorithm>

namespace sluice {

int ModelSpec::count(Mixer mixer) const {
  return static_cast<int>(std::ranges::count(layers, mixer, &LayerSpec::mixer));
}

int ModelSpec::count(FeedForward feed_forward) const {
  return static_cast<int>(std::ranges::count(layers, feed_forward, &LayerSpec::feed_forward));
}

int ModelSpec::widest_projection() const {
  return std::max({attention.projected_width(), delta.projected_width(), 2 * dense_width,
                   2 * moe.shared_width, hidden_size});
}

int ModelSpec::widest_branch() const {
  return std::max({attention.output_width(), delta.output_width(), dense_width, moe.shared_width});
}

}  // namespace sluice
