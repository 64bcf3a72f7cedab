#pragma once

#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "checkpoint/json_file.h"

namespace sluice {

// Sets the `sampling_defaults` and `sampling_reason` of a checkpoint whose spec is known, and warns
// of each setting that would change the output and is not applied. `config` is config.json.
void read_generation_config(const std::filesystem::path& folder, const Fields& config,
                            Checkpoint& checkpoint);

// The same for a GGUF file, from its metadata in the terms of those two files.
void read_gguf_sampling(const Fields& settings, const Fields& config, Checkpoint& checkpoint);

}  // namespace sluice
