#pragma once

#include "spec/device.h"

namespace sluice::ascend {

struct HcclLimits {
  int min_dispatched_hidden = 0;  // the hidden sizes that Dispatch V2 takes
  int max_dispatched_hidden = 0;
  bool full_mesh = false;
  int64_t window_bytes = 0;  // HCCL_BUFFSIZE
  int expert_granule = 1;
};

// Narrows `moe` to what CANN's operators take for this model, and HCCL's window holds: whether it
// fuses, how small steps travel, and how many tokens go in one call. Throws PlanError.
void fit_to_hccl(const HcclLimits& limits, const ModelSpec& spec, const EngineOptions& options,
                 MoePlan& moe, Reasons& reasons);

// The most tokens of a rank in one launch of the fused kernel.
int fused_round_rows(int64_t hidden, int64_t top_k, int ranks);

}  // namespace sluice::ascend
