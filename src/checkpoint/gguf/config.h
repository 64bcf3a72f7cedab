#pragma once

// Translates a GGUF file's metadata into the configs of the checkpoint that it was made from.

#include <vector>

#include "checkpoint/gguf/file.h"

namespace sluice::gguf {

// As config.json. Refuses other architectures, and keys that ask for what is not implemented.
Json model_config(const File& file);

// As generation_config.json.
Json generation_config(const File& file);

std::vector<int> end_tokens(const File& file);

}  // namespace sluice::gguf
