#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/model_weights.h"
#include "sluice/engine.h"
#include "spec/model_spec.h"
#include "spec/step.h"

namespace sluice {

// The one decoder: per layer a mixer (attention or gated delta), then a feed-forward (dense or
// MoE).
class Decoder {
 public:
  // Loads the weights, whose formats the plan has set, into the back end.
  Decoder(Backend& backend, const ModelSpec& spec, const ModelWeights& weights,
          std::span<const Placement> placements, const LoadProgress& progress);

  // Returns the logits of the step's output rows, which last until the next call.
  Buffer& forward(const Step& step);

  // Tokens routed to each expert since loading: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load() const;

 private:
  struct Layer {
    Owned<Norm> mixer_norm;
    Owned<Linear> mixer_in;
    Owned<Attention> attention;  // this or `delta`
    Owned<GatedDelta> delta;
    Owned<Linear> mixer_out;

    Owned<Norm> feed_forward_norm;
    Owned<Router> router;  // these two, or the dense pair
    Owned<Experts> experts;
    Owned<Linear> gate_up;
    Owned<Linear> down;
  };

  // An MoE layer uses up the first of the placements.
  Layer load_layer(const LayerSpec& kind, const LayerWeights& weights,
                   std::span<const Placement>& placements);
  Owned<Linear> load_linear(const std::vector<Weight>& parts) {
    return backend_.load_linear(parts);
  }
  void make_buffers();
  void mix(Layer& layer);
  void feed_forward(Layer& layer);

  Backend& backend_;
  ModelSpec spec_;
  Owned<Linear> embedding_;
  std::vector<Layer> layers_;
  Owned<Norm> final_norm_;
  Owned<Linear> head_;  // null if the embedding serves

  Owned<Buffer> residual_;
  Owned<Buffer> normed_;
  Owned<Buffer> projected_;
  Owned<Buffer> mixed_;
  Owned<Buffer> head_input_;
  Owned<Buffer> logits_;
  Owned<Routing> routing_;
};

}  // namespace sluice
