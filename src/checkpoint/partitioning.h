#pragma once

#include "checkpoint/model_weights.h"
#include "spec/partition.h"

namespace sluice {

// Narrow the weights to one rank's partition, so that nothing else is ever read. Formats must have
// been assigned already: a mixer of which the rank has no head is no longer present.
void keep_partition(const ModelSpec& spec, const Partition& partition, ModelWeights& weights);
void keep_partition(const ModelSpec& spec, const Partition& partition, DraftWeights& weights);

}  // namespace sluice
