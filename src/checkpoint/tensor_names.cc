#include "checkpoint/tensor_names.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <string_view>
#include <vector>

#include "base/text.h"

namespace sluice {
namespace {

// What torch.compile, FSDP and activation checkpointing insert anywhere in a name.
constexpr std::array kWrapperModules = {"_orig_mod", "_fsdp_wrapped_module",
                                        "_checkpoint_wrapped_module"};
constexpr std::array kDecoderModules = {"embed_tokens", "layers", "norm", "hyper_connection_mixer"};
constexpr std::array kTopModules = {"lm_head", "mtp"};
constexpr std::array kTowerNames = {"visual", "vision_tower", "vision_model"};
constexpr std::array kTowerModules = {"blocks", "merger", "patch_embed", "pos_embed"};

// As compressed-tensors, ModelOpt and ModelSlim end them.
constexpr std::array kCacheScaleEndings = {
    ".q_scale",        ".k_scale",         ".v_scale",      ".kv_scale",    ".prob_scale",
    ".q_zero_point",   ".k_zero_point",    ".v_zero_point", ".k_bias",      ".v_bias",
    ".kv_cache_scale", ".kv_cache_offset", ".fa_q.scale",   ".fa_q.offset", ".fa_k.scale",
    ".fa_k.offset",    ".fa_v.scale",      ".fa_v.offset"};

template <typename Names>
bool is_among(std::string_view name, const Names& names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

std::string published_name(const std::string& name, bool nested) {
  std::vector<std::string> parts;
  std::istringstream stream(name);
  for (std::string part; std::getline(stream, part, '.');) {
    if (!is_among(part, kWrapperModules)) parts.push_back(part);
  }
  // The first part that a model's own names start with ends the prefix.
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    const auto from = [&](auto first) { return join(std::vector(first, parts.end()), "."); };
    if (is_among(*part, kTopModules)) return from(part);
    if (is_among(*part, kTowerNames)) return "model.visual." + from(part + 1);
    if (is_among(*part, kTowerModules)) return "model.visual." + from(part);
    if (is_among(*part, kDecoderModules)) {
      return (nested ? "model.language_model." : "model.") + from(part);
    }
  }
  return name;
}

bool is_in_tower(const std::string& name) { return name.starts_with("model.visual."); }

bool is_in_draft_head(const std::string& name) { return name.starts_with("mtp."); }

bool is_outside_text_model(const std::string& name) {
  return is_in_tower(name) || is_in_draft_head(name) || name.ends_with("rotary_emb.inv_freq");
}

bool is_cache_scale(const std::string& name) {
  return name.find(".self_attn.") != std::string::npos &&
         std::ranges::any_of(kCacheScaleEndings,
                             [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace sluice
