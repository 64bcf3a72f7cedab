#pragma once

#include "checkpoint/safetensors.h"

namespace sluice {

// Throws CheckpointError if a shard has zeros in place of data, as after a download that reserved
// its space and never finished. It samples each shard, and follows the holes of sparse files.
//
// Models have zeros of their own, such as padded rows, new layers and pruned experts, but those
// keep to whole rows and tensors. Damage does not.
void check_not_zeroed(const TensorIndex& index);

}  // namespace sluice
