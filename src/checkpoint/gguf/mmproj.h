#pragma once

#include <filesystem>

#include "checkpoint/gguf/file.h"
#include "checkpoint/vision_weights.h"

namespace sluice::gguf {

// The vision tower of the model at `path`, from an mmproj file in its folder or the one above.
// Throws CheckpointError, with the reason, if none there is known to be this model's.
VisionWeights find_tower(const std::filesystem::path& path, const File& model, int hidden_size);

}  // namespace sluice::gguf
