#pragma once

#include "checkpoint/json_file.h"
#include "spec/model_spec.h"

namespace sluice {

// Adds what Qwen4 has beyond Qwen3.5: hyper-connections, the indexer, n-gram embeddings and the
// choice of DeltaNet's gate.
void read_qwen4_settings(const Fields& config, ModelSpec& spec);

}  // namespace sluice
