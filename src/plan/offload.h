#pragma once

// Routed experts on the CPU beside an accelerator, and on disk.

#include <string>
#include <vector>

#include "plan/plan.h"

namespace sluice {

struct ExpertTier {
  bool on_cpu = false;
  bool on_disk = false;
};

// The first is what the options ask for. The others are slower, for a model that does not fit.
std::vector<ExpertTier> expert_tiers(const ModelSpec& spec, const Device& device,
                                     const EngineOptions& options);

// Sizes the experts' memory in two parts, before and after `plan_sizes`.
class OffloadPlanner {
 public:
  // It gives the experts what was asked for, or else the least.
  OffloadPlanner(const Checkpoint& checkpoint, const EngineOptions& options, ExpertTier tier,
                 Plan& plan);
  // Adds what the caches have left, and the reasons. Throws MemoryShortfall.
  void finish();

 private:
  void add_layer(const LayerWeights& layer);
  // Of the memory that holds the experts, with a margin.
  int64_t room_for_experts() const;
  void explain();

  const ModelSpec& spec_;
  const EngineOptions& options_;
  ExpertTier tier_;
  Plan& plan_;
  int local_experts_ = 0;   // of a layer, on the fullest rank
  int64_t slot_bytes_ = 0;  // of one expert in every layer
  int64_t file_bytes_ = 0;  // the same in the checkpoint, without the MTP head
  bool converts_ = false;
};

// For a tier that was not asked for.
std::string describe_tier(const Plan& plan);

}  // namespace sluice
