#pragma once

#include <filesystem>
#include <string>

#include "sluice/engine.h"

namespace sluice {

// Writes the model in `source` to the new folder `out`, as a compressed-tensors checkpoint in
// `to`, which is "w8a8" or "w4a8". If this or `progress` throws, nothing is left behind.
void quantize_checkpoint(const std::filesystem::path& source, const std::filesystem::path& out,
                         const std::string& to, bool rotate, const LoadProgress& progress);

}  // namespace sluice
