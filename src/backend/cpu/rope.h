#pragma once

#include <cmath>

#include "spec/model_spec.h"
#include "spec/step.h"

namespace sluice::cpu {

// RoPE at one position.
class Rope {
 public:
  // `scratch` is room for the values that turn.
  Rope(const AttentionSpec& spec, const RotaryPosition& position, float* scratch)
      : pairs_(spec.rope_frequencies.size()), cosines_(scratch), sines_(scratch + pairs_) {
    for (size_t j = 0; j < pairs_; ++j) {
      const float angle =
          static_cast<float>(position[spec.rope_axis(j)]) * spec.rope_frequencies[j];
      cosines_[j] = std::cos(angle) * spec.rope_scale;
      sines_[j] = std::sin(angle) * spec.rope_scale;
    }
  }

  void rotate(float* head) const {
    for (size_t j = 0; j < pairs_; ++j) {
      const float low = head[j];
      const float high = head[j + pairs_];
      head[j] = low * cosines_[j] - high * sines_[j];
      head[j + pairs_] = high * cosines_[j] + low * sines_[j];
    }
  }

 private:
  size_t pairs_;
  float* cosines_;
  float* sines_;
};

}  // namespace sluice::cpu
