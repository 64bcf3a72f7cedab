#pragma once

// What a device really keeps for a model's weights and caches, its padding included.

#include "plan/plan.h"

namespace sluice {

// On the rank that has the most.
int64_t stored_weight_bytes(const Checkpoint& checkpoint, const Plan& plan);

int64_t stored_expert_bytes(const Plan& plan, const FfnWeights& expert);

// These two are over all layers, on the rank that has the most heads.
int64_t stored_page_bytes(const ModelSpec& spec, const Plan& plan);
int64_t stored_slot_bytes(const ModelSpec& spec, const Plan& plan);

// The tower's weights, its working memory, and the embeddings that are kept.
int64_t stored_vision_bytes(const Checkpoint& checkpoint, const Plan& plan);

}  // namespace sluice
