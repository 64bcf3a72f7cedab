#include "diagnostics/shapes.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

struct BuiltInShape {
  const char* name;
  int min_layers;
  int layers;
  const char* settings;  // beside the common ones
};

constexpr const char* kCommonSettings = R"(
    "vocab_size": 248320, "max_position_embeddings": 262144, "full_attention_interval": 4,
    "rope_theta": 1e7, "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "mtp_num_hidden_layers": 1,)";

constexpr std::array<BuiltInShape, 2> kShapes = {{
    {"qwen3.5-35b-a3b", 1, 40, R"(
    "model_type": "qwen3_5_moe", "hidden_size": 2048, "num_attention_heads": 16,
    "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,)"},
    {"qwen3.8-flash-next", 2, 48, R"(
    "model_type": "qwen4_exp", "hidden_size": 2560, "num_attention_heads": 24,
    "linear_num_value_heads": 48, "num_experts": 512, "num_experts_per_tok": 10,
    "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640,
    "output_gate_type": "sigmoid", "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 4,
    "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4,
    "ple_layer_ids": [2], "split_ngram_parts": 128, "eos_token_id": 248044,)"},
}};

}  // namespace

Checkpoint shaped_checkpoint(const std::string& shape, std::optional<int> layers) {
  const auto* found = std::ranges::find(kShapes, shape, &BuiltInShape::name);
  if (found == kShapes.end()) {
    throw PlanError(concat("shape is \"", shape, "\"; the built-in shapes are ", kShapes[0].name,
                           " and ", kShapes[1].name));
  }
  if (layers && (*layers < found->min_layers || *layers > found->layers)) {
    throw PlanError(concat("layers is ", *layers, "; it must be from ", found->min_layers, " to ",
                           found->layers));
  }
  return random_checkpoint(concat('{', kCommonSettings, found->settings, R"("num_hidden_layers": )",
                                  layers.value_or(found->layers), '}'));
}

}  // namespace sluice
