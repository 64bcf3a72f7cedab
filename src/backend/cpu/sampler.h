#pragma once

#include <cstddef>
#include <span>

#include "backend/cpu/kernels/kernels.h"
#include "spec/step.h"

namespace sluice::cpu {

size_t sampler_scratch_bytes(int vocab_size);

// Overwrites `logits`. Takes time linear in the vocabulary and the history.
Token sample(const Kernels& kernels, const SamplingMetadata& request, std::span<float> logits,
             std::byte* scratch);

}  // namespace sluice::cpu
