#pragma once

#include <filesystem>
#include <vector>

#include "sluice/options.h"

namespace sluice {

// What the MTP head predicts for the token after `tokens`, of which there must be two or more. For
// checking it against a reference; the engine itself never shows a draft.
std::vector<float> draft_logits(const std::filesystem::path& model, const EngineOptions& options,
                                const std::vector<Token>& tokens);

}  // namespace sluice
