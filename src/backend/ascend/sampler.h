#pragma once

#include <span>

#include "backend/ascend/context.h"
#include "spec/step.h"

namespace sluice::ascend {

// HostSampler::sample, on the device; only the tokens come back. Waits for it once.
void sample_rows(Context& context, const Tensor& logits, std::span<const SamplingMetadata> requests,
                 std::span<Token> tokens);

}  // namespace sluice::ascend
