#pragma once

#include <cstddef>
#include <span>

#include "backend/cpu/kernels/kernels.h"
#include "base/thread_pool.h"
#include "spec/step.h"

namespace sluice::cpu {

size_t sampler_scratch_bytes(int vocab_size);

// Overwrites `logits`. Takes time linear in the vocabulary and the history. The threads of `pool`
// share the work if it is not null, which changes no result.
Token sample(const Kernels& kernels, const SamplingMetadata& request, std::span<float> logits,
             std::byte* scratch, ThreadPool* pool);

}  // namespace sluice::cpu
