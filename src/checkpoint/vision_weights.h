#pragma once

#include <array>
#include <vector>

#include "checkpoint/model_weights.h"
#include "spec/vision_spec.h"

namespace sluice {

// Every matrix and norm has a bias.
struct VisionBlockWeights {
  Weight attention_norm, qkv, out;
  Weight mlp_norm, up, down;
};

struct VisionWeights {
  VisionSpec spec;
  std::array<Weight, kPatchFrames> patch_embedding;  // [hidden, channels x height x width]
  Weight position_table;                             // [table_side x table_side, hidden]
  std::vector<VisionBlockWeights> blocks;
  Weight merger_norm, merger_up, merger_down;

  void for_each(FunctionRef<void(const Weight&)> visit) const;
  void update_each(FunctionRef<void(Weight&)> update);
};

enum class TowerLayout { kTransformers, kMmproj };

VisionWeights describe_tower(const VisionSpec& spec, TowerLayout layout, TensorProvider& tensors);

}  // namespace sluice
