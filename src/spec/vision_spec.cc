#include "spec/vision_spec.h"

#include <algorithm>
#include <cmath>

namespace sluice {

int VisionSpec::widest_row() const {
  return std::max({3 * hidden_size, intermediate_size, merged_size(), patch_values()});
}

// Half of a head's pairs turn with the patch's row, and the other half with its column.
AttentionSpec VisionSpec::attention() const {
  constexpr float kTheta = 10000;
  AttentionSpec spec;
  spec.heads = spec.kv_heads = heads;
  spec.head_dim = hidden_size / heads;
  spec.score_scale = 1 / std::sqrt(static_cast<float>(spec.head_dim));
  const int pairs = spec.head_dim / 4;
  for (const int axis : {1, 2}) {
    for (int pair = 0; pair < pairs; ++pair) {
      const float exponent = static_cast<float>(pair) / static_cast<float>(pairs);
      spec.rope_frequencies.push_back(1 / std::pow(kTheta, exponent));
      spec.rope_axes.push_back(axis);
    }
  }
  return spec;
}

}  // namespace sluice
