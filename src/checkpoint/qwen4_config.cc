#include "checkpoint/qwen4_config.h"

#include <bit>

#include "base/text.h"

namespace sluice {
namespace {

IndexerSpec read_indexer(const Fields& config, const ModelSpec& model) {
  // transformers has no defaults for qwen4_exp.
  const auto setting = [&](const char* key, int lowest, int highest, int usual) {
    return config.integer(key, lowest, highest,
                          model.type == "qwen4_exp" ? std::nullopt : std::optional(usual));
  };
  const IndexerSpec spec = {
      .heads = setting("indexer_n_heads", 1, 256, model.type == "qwen4" ? 16 : 4),
      .head_dim = setting("indexer_head_dim", 1, 1024, 256),
      .budget = setting("indexer_budget", 1, 1 << 20, 2048),
      .compress_ratio = setting("indexer_compress_ratio", 2, 16, 4)};
  config.integer("indexer_kv_heads", 1, 1, 1);
  if (!std::has_single_bit<unsigned>(spec.compress_ratio))
    config.refuse("indexer_compress_ratio", "only 2, 4, 8 and 16 are implemented");
  if (spec.budget % spec.compress_ratio != 0)
    config.refuse("indexer_budget", "it must be a multiple of indexer_compress_ratio");
  if (const int turned = 2 * static_cast<int>(model.attention.rope_frequencies.size());
      spec.head_dim < turned)
    config.refuse("indexer_head_dim",
                  concat("it must hold the ", turned, " values that RoPE turns"));
  return spec;
}

PleSpec read_ple(const Fields& config, int hidden_size) {
  // A GGUF file names the one that n-grams stop at.
  const std::vector<int> eos =
      config.indices(config.has("ple_eos_token_id") ? "ple_eos_token_id" : "eos_token_id");
  if (eos.empty()) config.refuse("eos_token_id", "n-gram embeddings need it");
  const PleSpec spec = {
      .ngram_size = config.integer("ngram_size", 2, kMaxNgramSize, 3),
      .heads_per_ngram = config.integer("heads_per_ngram", 1, 64, 8),
      .embed_dim = config.integer("ple_embed_dim", 1, 1 << 16, hidden_size),
      .conv_width = config.integer("ple_conv_kernel_size", 1, kMaxConvWidth, 4),
      .eos_token = eos.front(),
      .min_head_rows = config.integer("ngram_vocab_size_base", 1, 1 << 30, 20'000'000),
      .row_multiple = config.integer("make_ngram_vocab_size_divisible_by", 1, INT32_MAX, 128),
      .shards = config.integer("split_ngram_parts", 1, 1 << 12, 512),
      .seed = config.integer("seed", 0, INT32_MAX, 1234)};
  if (spec.embed_dim % spec.heads() != 0)
    config.refuse("ple_embed_dim",
                  concat("it must be a multiple of the ", spec.heads(), " n-gram heads"));
  return spec;
}

}  // namespace

void read_qwen4_settings(const Fields& config, ModelSpec& spec) {
  constexpr size_t kMaxPleLayers = 16;
  spec.hyper = {.streams = config.integer("hc_count", 2, 16, 4),
                .hidden_size = spec.hidden_size,
                .rank = config.integer("hc_lowrank", 1, 1 << 14, 320),
                .norm_eps = spec.norm_eps};
  spec.attention.indexer = read_indexer(config, spec);
  spec.delta.sigmoid_gate = config.text("output_gate_type", "silu") == "sigmoid";
  spec.declares_draft_head |= config.integer("num_mtp_layers", 0, 64, 0) > 0;

  const std::vector<int> ple_layers = config.indices("ple_layer_ids");
  if (ple_layers.empty() || spec.type == "qwen4") return;
  if (ple_layers.size() > kMaxPleLayers)
    config.refuse("ple_layer_ids", concat("the limit is ", kMaxPleLayers, " layers"));
  for (const int id : ple_layers) {
    if (id < 1 || id > std::ssize(spec.layers) || spec.layers[id - 1].mixer != Mixer::kGatedDelta)
      config.refuse("ple_layer_ids", "each must be a linear_attention layer, counted from 1");
    spec.layers[id - 1].has_ple = true;
  }
  spec.ple = read_ple(config, spec.hidden_size);
}

}  // namespace sluice
