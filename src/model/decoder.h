#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "model/host_experts.h"
#include "model/residual.h"
#include "model/tensor_parallel.h"
#include "plan/plan.h"
#include "sluice/engine.h"
#include "spec/model_spec.h"
#include "spec/step.h"

namespace sluice {

// The one decoder: per layer a mixer (attention or gated delta), then a feed-forward (dense or
// MoE). The MTP head is one more such layer.
class Decoder {
 public:
  // Gives the checkpoint's weights their planned formats, and loads them into the back end.
  Decoder(Backend& backend, Checkpoint& checkpoint, const Plan& plan,
          const LoadProgress& progress = {});

  // Returns the logits of the step's output rows, which last until the next call.
  Buffer& forward(const Step& step);

  // Tokens routed to each expert since loading: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load() const;

 private:
  struct Layer {
    BlockInput mixer_input;
    Owned<Linear> mixer_in;      // null if this rank has none of the heads
    Owned<Attention> attention;  // this or `delta`
    Owned<GatedDelta> delta;
    Range Partition::*mixer_columns = nullptr;
    Owned<Linear> mixer_out;

    BlockInput feed_forward_input;
    Owned<Router> router;
    Owned<Experts> experts;
    Owned<Linear> gate_up;  // of a dense layer, or of a shared expert apart from the routed ones
    Owned<Linear> down;
  };

  struct DraftHead {
    Owned<Norm> token_norm;
    Owned<Norm> hidden_norm;
    Owned<Linear> token_in;
    Owned<Linear> hidden_in;
    Layer layer;
    BlockInput final_input;
    Owned<Linear> output_head;  // null if the model's serves

    Owned<Buffer> hidden;  // the hidden states that a pass starts from
    Residual residual;
  };

  // An MoE layer uses up the first of the placements.
  Layer load_layer(const LayerSpec& kind, const LayerWeights& weights, const Plan& plan,
                   std::span<const Placement>& placements);
  Owned<Linear> load_linear(const std::vector<Weight>& parts) { return ops_.load_linear(parts); }
  Owned<Norm> load_norm(const Weight& weight) { return ops_.load_norm(weight, spec_.norm_eps); }
  void load_draft_head(DraftWeights& weights, const Weight& output_head, const Plan& plan);
  void make_buffers(const Plan& plan);

  void run_model(ForwardBatch batch);
  void run_draft_head(const ForwardBatch& batch);
  // From `normed_` up to the input of the mixer's last matrix, in `mixed_`.
  void mix(const ForwardBatch& batch, Layer& layer, bool only_outputs);
  // The rest of the layer, which ends in the input of whatever comes next.
  void feed_forward(const ForwardBatch& batch, Layer& layer, Residual& residual, BlockInput& next,
                    Buffer& next_input);
  void run_divided_experts(const ForwardBatch& batch, Layer& layer, Residual& residual,
                           const ResidualAdd& add);
  // Returns the input of `down`.
  const Buffer& swiglu(const ForwardBatch& batch, const Layer& layer, const Buffer& in,
                       Range Partition::*columns);
  void run_host_experts(const ForwardBatch& batch, Layer& layer, const ResidualAdd& add);
  void run_experts(const ForwardBatch& batch, Layer& layer, const Buffer* shared_results,
                   const ResidualAdd& add);
  void compute_logits(const ForwardBatch& batch);

  Backend& backend_;
  Ops& ops_;
  ModelSpec spec_;
  TensorParallel parallel_;
  Owned<Linear> embedding_;
  std::vector<Layer> layers_;
  BlockInput final_input_;
  Owned<Linear> head_;  // null if the embedding serves
  std::unique_ptr<DraftHead> draft_;
  std::array<char, 4> graph_keys_ = {};  // an address to stand for each kind of pass

  std::unique_ptr<Residual> residual_;
  Owned<Buffer> normed_;
  Owned<Buffer> shared_input_;
  Owned<Buffer> projected_;
  Owned<Buffer> mixed_;
  Owned<Buffer> head_input_;
  Owned<Buffer> logits_;
  Owned<Routing> routing_;
  std::unique_ptr<HostExperts> host_experts_;
};

}  // namespace sluice
