#include "checkpoint/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"
#include "checkpoint/config_overrides.h"
#include "checkpoint/qwen4_config.h"
#include "checkpoint/rope_config.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// Far above any real model, and small enough that no width overflows an int.
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxHeads = 1 << 10;
constexpr int kMaxHeadDim = 1 << 10;
constexpr int kMaxLayers = 1 << 10;
constexpr int kMaxExperts = 1 << 11;
constexpr int kMaxExpertsInAll = 1 << 18;
constexpr int kMaxPositions = 1 << 24;  // float holds every position up to here

// What a model_type implies, beyond what its config spells out.
struct Family {
  std::string_view type;
  bool hybrid = false;  // DeltaNet layers, gated attention, partial RoPE and zero-centred norms
  QkNorm qk_norm = QkNorm::kPerHead;
  int head_dim = 0;  // the default; 0 is hidden_size / heads
  double norm_eps = 1e-6;
  bool moe = false;
  bool sparse_layers = false;  // obeys mlp_only_layers and decoder_sparse_step
  bool renormalize = true;     // the default of norm_topk_prob
  bool always_renormalize = false;
  bool qwen4 = false;  // see qwen4_config.h
};

constexpr std::array kFamilies = {
    Family{.type = "qwen4_exp", .hybrid = true, .head_dim = 256, .moe = true, .qwen4 = true},
    Family{.type = "qwen4_moe", .hybrid = true, .head_dim = 256, .moe = true, .qwen4 = true},
    Family{.type = "qwen4", .hybrid = true, .head_dim = 256, .qwen4 = true},
    Family{.type = "qwen3_5_moe",
           .hybrid = true,
           .head_dim = 256,
           .moe = true,
           .always_renormalize = true},
    Family{.type = "qwen3_5", .hybrid = true, .head_dim = 256},
    Family{
        .type = "qwen3_next", .hybrid = true, .head_dim = 256, .moe = true, .sparse_layers = true},
    Family{.type = "qwen3_moe", .moe = true, .sparse_layers = true, .renormalize = false},
    Family{.type = "qwen3", .head_dim = 128},
    Family{.type = "granitemoe", .qk_norm = QkNorm::kNone, .moe = true, .always_renormalize = true},
    Family{.type = "olmoe",
           .qk_norm = QkNorm::kWholeProjection,
           .norm_eps = 1e-5,
           .moe = true,
           .renormalize = false},
    Family{.type = "llama", .qk_norm = QkNorm::kNone},
};

const Family& find_family(const Fields& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
    if (type == family.type || (family.hybrid && type == concat(family.type, "_text"))) {
      return family;
    }
    known.push_back(family.type);
  }
  config.refuse("model_type", "the implemented architectures are " + join(known));
}

// Settings of related architectures, each with the value at which it does nothing.
constexpr const char* kForeignSettings = R"({
  "attention_chunk_size": null, "attn_logit_softcapping": null, "dual_chunk_attention_config": null,
  "final_logit_softcapping": null, "hidden_activation": "silu", "logit_scale": 1, "n_group": 1,
  "no_rope_layers": [], "per_layer_config": null, "query_pre_attn_scalar": null,
  "routed_scaling_factor": 1, "scoring_func": "softmax", "swiglu_limit": null})";

void refuse_foreign_settings(const Fields& config, const Family& family) {
  Json foreign = Json::parse(kForeignSettings);
  if (family.type != "olmoe") foreign["clip_qkv"] = nullptr;
  if (family.type != "granitemoe") {
    foreign["attention_multiplier"] = nullptr;
    for (const char* key : {"embedding_multiplier", "residual_multiplier", "logits_scaling"}) {
      foreign[key] = 1;
    }
  }
  for (const auto& [key, neutral] : foreign.items()) {
    if (config.has(key) && *config.find(key) != neutral) {
      config.refuse(key, concat("that is not implemented for ", family.type));
    }
  }
}

void refuse_unimplemented(const Fields& config, const Family& family) {
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.refuse("hidden_act", "only silu is implemented");
  }
  const std::string gate = config.text("output_gate_type", "silu");
  if (gate != "silu" && gate != "swish" && !(family.qwen4 && gate == "sigmoid"))
    config.refuse("output_gate_type", concat("that is not implemented for ", family.type));

  if (config.flag("use_sliding_window", false)) {
    config.refuse("use_sliding_window", "sliding-window attention is not implemented");
  }
  // Qwen's configs name a window that only use_sliding_window switches on.
  if (config.has("sliding_window") && !family.type.starts_with("qwen")) {
    config.refuse("sliding_window", "sliding-window attention is not implemented");
  }
  refuse_foreign_settings(config, family);
  const auto require = [&](const char* key, bool implemented) {
    if (config.flag(key, implemented) != implemented) {
      config.refuse(key, concat("that is not implemented for ", family.type));
    }
  };
  require("rope_interleaved", false);
  require("is_causal", true);
  require("attn_output_gate", family.hybrid);
  if (family.always_renormalize) require("norm_topk_prob", true);
  if (family.moe && !family.sparse_layers && !config.indices("mlp_only_layers").empty()) {
    config.refuse("mlp_only_layers", concat("that is not implemented for ", family.type));
  }
}

std::vector<LayerSpec> read_layers(const Fields& config, const Family& family) {
  std::vector<LayerSpec> layers(config.integer("num_hidden_layers", 1, kMaxLayers));
  const Json* types = config.find("layer_types");
  if (types != nullptr && (!types->is_array() || types->size() != layers.size())) {
    config.refuse("layer_types",
                  concat("expected a list of ", layers.size(), " (num_hidden_layers)"));
  }
  const int interval =
      family.hybrid ? config.integer("full_attention_interval", 1, kMaxLayers, 4) : 1;
  const int moe_step =
      family.sparse_layers ? config.integer("decoder_sparse_step", 1, kMaxLayers, 1) : 1;
  const std::vector<int> dense_layers = config.indices("mlp_only_layers");

  for (int index = 0; LayerSpec & layer : layers) {
    bool attends = (index + 1) % interval == 0;
    if (types != nullptr) {
      const Json& type = (*types)[index];
      const std::string name = type.is_string() ? type.get<std::string>() : "";
      attends = name == "full_attention" || name == "attention" ||
                (family.qwen4 && name == "indexed_attention");
      const bool known =
          attends || (family.hybrid && (name == "linear_attention" || name == "mamba"));
      if (!known) {
        config.refuse("layer_types", concat(type.dump(), " is not implemented for ", family.type));
      }
    }
    const bool routes = family.moe && (index + 1) % moe_step == 0 &&
                        std::ranges::find(dense_layers, index) == dense_layers.end();
    layer.mixer = attends ? Mixer::kAttention : Mixer::kGatedDelta;
    layer.feed_forward = routes ? FeedForward::kMoe : FeedForward::kDense;
    ++index;
  }
  return layers;
}

AttentionSpec read_attention(const Fields& config, const Family& family, const ModelSpec& model) {
  AttentionSpec spec;
  spec.heads = config.integer("num_attention_heads", 1, std::min(kMaxHeads, model.hidden_size));
  spec.kv_heads = config.integer("num_key_value_heads", 1, spec.heads, spec.heads);
  if (spec.heads % spec.kv_heads != 0) {
    config.refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  const int implied_dim = family.head_dim > 0 ? family.head_dim : model.hidden_size / spec.heads;
  spec.head_dim = config.integer("head_dim", 1, kMaxHeadDim, implied_dim);
  spec.output_gate = family.hybrid;
  spec.bias = config.flag("attention_bias", false);
  spec.qk_norm = family.qk_norm;
  spec.norm_eps = model.norm_eps;
  spec.score_scale = 1 / std::sqrt(static_cast<float>(spec.head_dim));
  if (family.type == "olmoe") spec.clip = static_cast<float>(config.positive("clip_qkv", 0));
  read_rope(config, family.hybrid, model.max_positions, spec);
  return spec;
}

DeltaSpec read_delta(const Fields& config, float norm_eps) {
  const DeltaSpec spec = {
      .key_heads = config.integer("linear_num_key_heads", 1, kMaxHeads),
      .value_heads = config.integer("linear_num_value_heads", 1, kMaxHeads),
      .key_dim = config.integer("linear_key_head_dim", 1, kMaxHeadDim),
      .value_dim = config.integer("linear_value_head_dim", 1, kMaxHeadDim),
      .conv_width = config.integer("linear_conv_kernel_dim", 1, kMaxConvWidth, 4),
      .norm_eps = norm_eps};
  if (spec.value_heads % spec.key_heads != 0) {
    config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  return spec;
}

MoeSpec read_moe(const Fields& config, const Family& family, int layers) {
  const bool qwen = family.type.starts_with("qwen");
  const int max_local_experts = std::min(kMaxExperts, kMaxExpertsInAll / layers);
  MoeSpec spec;
  spec.experts = config.integer(
      config.has("num_local_experts") ? "num_local_experts" : "num_experts", 1, max_local_experts);
  spec.top_k = config.integer("num_experts_per_tok", 1, spec.experts);
  spec.width = config.integer(qwen ? "moe_intermediate_size" : "intermediate_size", 1, kMaxWidth);
  if (family.hybrid) {
    spec.shared_width = config.integer("shared_expert_intermediate_size", 1, kMaxWidth);
  }
  spec.renormalize = config.flag("norm_topk_prob", family.renormalize);
  return spec;
}

void read_granite_multipliers(const Fields& config, ModelSpec& spec) {
  spec.embedding_scale = static_cast<float>(config.number("embedding_multiplier", 1));
  spec.residual_scale = static_cast<float>(config.number("residual_multiplier", 1));
  spec.attention.score_scale = static_cast<float>(config.positive("attention_multiplier", 1));
  spec.logit_scale = static_cast<float>(1 / config.positive("logits_scaling", 1));
}

ModelSpec read_text_model(const Fields& text, const Family& family) {
  refuse_unimplemented(text, family);

  ModelSpec spec;
  spec.type = family.type;
  spec.vocab_size = text.integer("vocab_size", 1, kMaxVocabulary);
  spec.hidden_size = text.integer("hidden_size", 1, kMaxWidth);
  spec.max_positions = text.integer("max_position_embeddings", 1, kMaxPositions);
  spec.norm_eps = static_cast<float>(text.positive("rms_norm_eps", family.norm_eps));
  spec.zero_centred_norms = family.hybrid;
  spec.layers = read_layers(text, family);
  spec.attention = read_attention(text, family, spec);
  spec.max_positions = static_cast<int>(std::clamp<double>(
      stretched_context(text, spec.max_positions), spec.max_positions, kMaxPositions));
  if (spec.count(Mixer::kGatedDelta) > 0) spec.delta = read_delta(text, spec.norm_eps);
  if (const int layers = spec.count(FeedForward::kMoe); layers > 0) {
    spec.moe = read_moe(text, family, layers);
  }
  if (spec.count(FeedForward::kDense) > 0) {
    spec.dense_width = text.integer("intermediate_size", 1, kMaxWidth);
    spec.dense_bias = text.flag("mlp_bias", false);
  }
  spec.declares_draft_head = family.hybrid && text.integer("mtp_num_hidden_layers", 0, 64, 0) > 0;
  if (family.qwen4) read_qwen4_settings(text, spec);
  if (family.type == "granitemoe") read_granite_multipliers(text, spec);
  return spec;
}

// Nothing reads the text model's settings from beside its text_config, so one that would make a
// difference in there was put in the wrong place.
void refuse_misplaced(const Fields& config, const Family& family, const ModelSpec& spec) {
  for (const auto& [key, value] : config.json().items()) {
    if (value.is_null() || key == "text_config") continue;
    Json text = config.object("text_config").json();
    replace_setting(key, value, text);
    try {
      if (read_text_model(Fields(text, ""), family) == spec) continue;
    } catch (const CheckpointError& error) {
      config.refuse(key, concat("it belongs in text_config, where ", error.what()));
    }
    config.refuse(key, key.starts_with("rope_")
                           ? "it belongs in text_config.rope_parameters, so move it there"
                           : "it belongs in text_config, which says otherwise; move or remove it");
  }
}

}  // namespace

Fields text_config(const Fields& config) {
  return config.has("text_config") ? config.object("text_config") : config;
}

bool has_tied_head(const Fields& config) {
  return config.flag("tie_word_embeddings", text_config(config).flag("tie_word_embeddings", false));
}

ModelSpec read_model_spec(const Fields& config) {
  const Family& family = find_family(config);
  ModelSpec spec = read_text_model(text_config(config), family);
  if (config.has("text_config")) refuse_misplaced(config, family, spec);
  spec.tied_head = has_tied_head(config);
  return spec;
}

}  // namespace sluice
