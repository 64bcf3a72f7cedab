#include "checkpoint/gguf/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>

#include "base/text.h"
#include "sluice/error.h"
#include "spec/model_spec.h"

namespace sluice::gguf {
namespace {

constexpr int kMaxSize = 1 << 30;  // config.json's own limits follow

// GGUF's name for something, and transformers'.
struct Names {
  const char* gguf;
  const char* config;
};

constexpr Names kArchitectures[] = {
    {"qwen4exp", "qwen4_exp"},    {"qwen35moe", "qwen3_5_moe"}, {"qwen35", "qwen3_5"},
    {"qwen3next", "qwen3_next"},  {"qwen3moe", "qwen3_moe"},    {"qwen3", "qwen3"},
    {"granitemoe", "granitemoe"}, {"olmoe", "olmoe"},           {"llama", "llama"}};

// These include some that the reader of config.json refuses.
constexpr Names kOptionalSettings[] = {
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.clamp_kqv", "clip_qkv"},
    {"attention.scale", "attention_multiplier"},
    {"attention.sliding_window", "sliding_window"},
    {"attention.causal", "is_causal"},
    {"attention.rope_pattern", "no_rope_layers"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"expert_group_count", "n_group"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},
    {"attn_logit_softcapping", "attn_logit_softcapping"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {"nextn_predict_layers", "mtp_num_hidden_layers"}};

constexpr Names kRopeScalingSettings[] = {
    {"factor", "factor"},
    {"original_context_length", "original_max_position_embeddings"},
    {"yarn_attn_factor", "attention_factor"},
    {"yarn_ext_factor", "extrapolation_factor"},
    {"yarn_beta_fast", "beta_fast"},
    {"yarn_beta_slow", "beta_slow"},
    {"yarn_truncate", "truncate"}};

constexpr Names kSamplingSettings[] = {{"temp", "temperature"},
                                       {"top_k", "top_k"},
                                       {"top_p", "top_p"},
                                       {"min_p", "min_p"},
                                       {"penalty_repeat", "repetition_penalty"}};

// The keys of one architecture.
class Settings {
 public:
  Settings(const File& file, const std::string& architecture)
      : fields_(file.fields()), prefix_(architecture + '.') {}

  int size(const char* key, std::optional<int> fallback = {}) const {
    return fields_.integer(prefix_ + key, 1, kMaxSize, fallback);
  }

  // To llama.cpp, zero means that a key is not set.
  const Json* find(const std::string& key) const {
    const Json* value = fields_.find(prefix_ + key);
    return value != nullptr && *value != 0 ? value : nullptr;
  }

  void copy(const std::string& key, const char* name, Json& config) const {
    if (const Json* value = find(key)) config[name] = *value;
  }

  void require(const char* key, const Json& neutral) const {
    const Json* value = find(key);
    if (value != nullptr && *value != neutral)
      fields_.refuse(prefix_ + key, "that is not implemented");
  }

 private:
  Fields fields_;
  std::string prefix_;
};

const Names& find_architecture(const Fields& metadata) {
  constexpr const char* kKey = "general.architecture";
  if (metadata.text("general.type", "model") == "adapter")
    metadata.refuse("general.type", "merge the adapter into its base model first");
  const std::string name = metadata.text(kKey);
  if (name == "clip") metadata.refuse(kKey, "this is a vision tower, so give the model's own file");
  std::vector<const char*> known;
  for (const Names& architecture : kArchitectures) {
    if (name == architecture.gguf) return architecture;
    known.push_back(architecture.gguf);
  }
  metadata.refuse(kKey, "the implemented architectures are " + join(known));
}

Json rope_settings(const Settings& settings, int head_dim) {
  Json rope = Json::object();
  settings.copy("rope.freq_base", "rope_theta", rope);
  settings.copy("rope.dimension_sections", "mrope_section", rope);
  // Rounded up, since its product with the size is rounded down.
  const double turned = settings.size("rope.dimension_count", head_dim);
  rope["partial_rotary_factor"] = std::nextafter(turned / head_dim, 1.0);
  settings.require("rope.scale_linear", 1);
  settings.require("rope.scaling.attn_factor", 1);
  settings.require("rope.scaling.yarn_log_multiplier", 0);
  const Json* type = settings.find("rope.scaling.type");
  if (type != nullptr && *type == "none") return rope;
  for (const auto& [key, name] : kRopeScalingSettings)
    settings.copy(concat("rope.scaling.", key), name, rope);
  if (type != nullptr || rope.contains("factor"))
    rope["rope_type"] = type != nullptr ? *type : "linear";
  return rope;
}

void add_delta_net(const File& file, const Settings& settings, int layers, Json& config) {
  const int value_heads = settings.size("ssm.time_step_rank");
  config["linear_num_key_heads"] = settings.size("ssm.group_count");
  config["linear_num_value_heads"] = value_heads;
  config["linear_key_head_dim"] = settings.size("ssm.state_size");
  config["linear_value_head_dim"] = settings.size("ssm.inner_size") / value_heads;
  config["linear_conv_kernel_dim"] = settings.size("ssm.conv_kernel");
  for (int layer = 0; layer < layers; ++layer) {
    const bool attends = file.tensors.contains(concat("blk.", layer, ".attn_output.weight"));
    config["layer_types"].push_back(attends ? "full_attention" : "linear_attention");
  }
}

void add_qwen4(const File& file, const Settings& settings, Json& config) {
  const Fields metadata = file.fields();
  config["output_gate_type"] = "sigmoid";
  config["hc_count"] = settings.size("hyper_connection.count");
  config["hc_lowrank"] = settings.size("hyper_connection.low_rank");
  config["indexer_n_heads"] = settings.size("attention.indexer.head_count");
  config["indexer_head_dim"] = settings.size("attention.indexer.key_length");
  config["indexer_budget"] = settings.size("attention.indexer.top_k");
  constexpr const char* kRatios = "qwen4exp.attention.compress_ratios";
  for (const int ratio : metadata.indices(kRatios)) {
    if (ratio == 0) continue;
    if (config.value("indexer_compress_ratio", ratio) != ratio)
      metadata.refuse(kRatios, "all attention layers must have one ratio");
    config["indexer_compress_ratio"] = ratio;
  }

  const std::vector<int> layers = metadata.indices("qwen4exp.ple.layers");
  if (layers.empty()) return;
  if (layers.size() > 1)
    metadata.refuse("qwen4exp.ple.layers", "the format has room for one table");
  const auto table = file.tensors.find("per_layer_token_embd.weight");
  if (table == file.tensors.end())
    throw CheckpointError(concat("tensor per_layer_token_embd.weight is missing from ", file.name));
  const int ngram_size = settings.size("ple.ngram_size");
  const int heads = settings.size("ple.heads_per_ngram");
  config["ple_layer_ids"] = {int64_t{layers.front()} + 1};
  config["ngram_size"] = ngram_size;
  config["heads_per_ngram"] = heads;
  config["ple_embed_dim"] = std::min(ngram_size - 1, kMaxNgramSize) * int64_t{heads} *
                            std::min<int64_t>(table->second.shape.back(), 1 << 17);
  config["ple_conv_kernel_size"] = settings.size("ple.conv_kernel");
  config["ple_eos_token_id"] = metadata.integer("qwen4exp.ple.eos_token_id", 0, kMaxSize);
  // The hash is in the metadata, and whatever rows it leaves over are padding.
  config["make_ngram_vocab_size_divisible_by"] = table->second.shape.front();
}

bool has_tensor_ending(const File& file, std::string_view ending) {
  return std::ranges::any_of(file.tensors,
                             [&](const auto& entry) { return entry.first.ends_with(ending); });
}

}  // namespace

Json model_config(const File& file) {
  constexpr int kMaxBlocks = 1 << 11;
  const Fields metadata = file.fields();
  const Names& architecture = find_architecture(metadata);
  const std::string type = architecture.config;
  const std::string prefix = concat(architecture.gguf, '.');
  const Settings settings(file, architecture.gguf);
  if (metadata.has("prism.hadamard.version"))
    metadata.refuse("prism.hadamard.version", "weights that are rotated so are not implemented");
  settings.require("expert_gating_func", 1);  // softmax
  if (type == "llama") settings.require("expert_count", 0);
  const auto embedding = file.tensors.find("token_embd.weight");
  if (embedding == file.tensors.end())
    throw CheckpointError(concat("tensor token_embd.weight is missing from ", file.name));

  const int blocks = metadata.integer(prefix + "block_count", 1, kMaxBlocks);
  const int layers = blocks - metadata.integer(prefix + "nextn_predict_layers", 0, blocks - 1, 0);
  const int hidden = settings.size("embedding_length");
  const int heads = settings.size("attention.head_count");
  const int head_dim = settings.size("attention.key_length", std::max(1, hidden / heads));
  settings.require("attention.value_length", head_dim);
  Json config = {{"model_type", type},
                 {"vocab_size", embedding->second.shape.front()},
                 {"max_position_embeddings", settings.size("context_length")},
                 {"num_hidden_layers", layers},
                 {"hidden_size", hidden},
                 {"num_attention_heads", heads},
                 {"head_dim", head_dim},
                 {"rope_parameters", rope_settings(settings, head_dim)},
                 {"tie_word_embeddings", !file.tensors.contains("output.weight")},
                 {"attention_bias", has_tensor_ending(file, "attn_output.bias")},
                 {"mlp_bias", has_tensor_ending(file, "ffn_down.bias")},
                 {"norm_topk_prob", type != "olmoe"},
                 {"eos_token_id", end_tokens(file)}};
  for (const auto& [key, name] : kOptionalSettings) settings.copy(key, name, config);
  if (type.starts_with("qwen3_5") || type == "qwen3_next" || type == "qwen4_exp")
    add_delta_net(file, settings, layers, config);
  if (type == "qwen4_exp") add_qwen4(file, settings, config);
  return config;
}

Json generation_config(const File& file) {
  const Fields metadata = file.fields();
  Json config = Json::object();
  for (const auto& [key, name] : kSamplingSettings) {
    if (const Json* value = metadata.find(concat("general.sampling.", key))) config[name] = *value;
  }
  config["suppress_tokens"] = metadata.indices("tokenizer.ggml.suppress_tokens");
  return config;
}

std::vector<int> end_tokens(const File& file) {
  const Fields metadata = file.fields();
  std::vector<int> ids;
  for (const char* kind : {"eos", "eot", "eom"}) {
    for (const int id : metadata.indices(concat("tokenizer.ggml.", kind, "_token_id")))
      ids.push_back(id);
  }
  // The format has room for only one of the tokens that generation_config.json lists.
  const Json* tokens = metadata.find("tokenizer.ggml.tokens");
  if (tokens == nullptr || !tokens->is_array()) return ids;
  for (const Json name :
       {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}) {
    const auto id =
        static_cast<int>(std::find(tokens->begin(), tokens->end(), name) - tokens->begin());
    if (id < std::ssize(*tokens) && std::ranges::count(ids, id) == 0) ids.push_back(id);
  }
  return ids;
}

}  // namespace sluice::gguf
