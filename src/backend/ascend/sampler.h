#pragma once

#include <span>

#include "backend/ascend/graphs.h"
#include "spec/step.h"

namespace sluice::ascend {

// HostSampler::sample, on the device; only the tokens come back. Waits for it once.
void sample_rows(Context& context, GraphCache& graphs, const Tensor& logits,
                 std::span<const SamplingMetadata> requests, std::span<Token> tokens);

}  // namespace sluice::ascend
