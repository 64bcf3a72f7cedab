#include "diagnostics/shapes.h"

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

Checkpoint shaped_checkpoint(const std::string& shape, std::optional<int> layers) {
  constexpr int kLayers = 40;
  if (shape != "qwen3.5-35b-a3b") {
    throw PlanError(concat("shape is \"", shape, "\"; the built-in shape is qwen3.5-35b-a3b"));
  }
  if (layers && (*layers < 1 || *layers > kLayers)) {
    throw PlanError(concat("layers is ", *layers, "; it must be from 1 to ", kLayers));
  }
  return random_checkpoint(concat(R"({
    "model_type": "qwen3_5_moe", "vocab_size": 248320, "hidden_size": 2048,
    "max_position_embeddings": 262144, "full_attention_interval": 4, "rope_theta": 1e7,
    "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "mtp_num_hidden_layers": 1, "num_hidden_layers": )",
                                  layers.value_or(kLayers), '}'));
}

}  // namespace sluice
