#pragma once

#include <string>

namespace sluice {

// The name that a tensor or module has in a published release, whatever prefixes its writer added
// or dropped. `nested` is for a config with a text_config, whose decoder is `model.language_model`.
std::string published_name(const std::string& name, bool nested);

// These take published names.
bool is_in_tower(const std::string& name);
bool is_in_draft_head(const std::string& name);
// The vision tower, the draft head, and the RoPE tables that old checkpoints saved.
bool is_outside_text_model(const std::string& name);
// A scale or zero point for a quantised KV cache, or for the queries that would read it.
bool is_cache_scale(const std::string& name);

}  // namespace sluice
