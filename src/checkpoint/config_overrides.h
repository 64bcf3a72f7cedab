#pragma once

#include <string>

#include "checkpoint/json_file.h"

namespace sluice {

// Changes a config.json as vLLM's --hf-overrides does: what stands under `text_config` is merged
// at every depth, and any other setting replaces the old one. Unlike vLLM, it gives the text model
// its settings at whichever of the two levels they are written.
void apply_hf_overrides(const Json& overrides, Json& config);

// Replaces one setting of a text model's config, wherever that config keeps it.
void replace_setting(const std::string& key, const Json& value, Json& text);

}  // namespace sluice
