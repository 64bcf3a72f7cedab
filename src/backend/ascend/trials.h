#pragma once

// Small computations that show whether a feature works here. Each runs on a device that is taken to
// have it, and is compared with the reference back end. It throws DeviceError, saying why, if not.

#include "comm/transport.h"
#include "spec/device.h"

namespace sluice::ascend {

// With a prompt, under a decay that is stronger than CANN's documents allow, as a model's is.
void try_gated_delta(const Device& device, int prompt_rows);
// A prompt, and then decode steps enough to record and replay a graph.
void try_attention(const Device& device, int head_dim);
// In BF16 and in W8A8. With a transport, all ranks call it together, and the last has no tokens.
void try_experts(const Device& device, Transport* transport);

}  // namespace sluice::ascend
