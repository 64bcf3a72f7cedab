#include "checkpoint/model_weights.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"

namespace sluice {
namespace {

struct FfnNames {
  const char* gate;
  const char* up;
  const char* down;
};

constexpr FfnNames kUsualNames = {"gate_proj", "up_proj", "down_proj"};
constexpr FfnNames kGraniteNames = {"w1", "w3", "w2"};  // of its experts, where they are separate

// Knows the tensor names of every family. Layouts are told apart by the names that are present.
class Describer {
 public:
  Describer(const ModelSpec& spec, TensorProvider& tensors)
      : spec_(spec), tensors_(tensors), hidden_(spec.hidden_size) {}

  ModelWeights model() {
    const std::string trunk = trunk_prefix();
    ModelWeights weights;
    weights.embedding = linear(trunk + "embed_tokens", spec_.vocab_size, hidden_, Role::kEmbedding);
    for (size_t index = 0; index < spec_.layers.size(); ++index) {
      weights.layers.push_back(layer(concat(trunk, "layers.", index, '.'), spec_.layers[index]));
    }
    weights.head_input = head_input(trunk);
    // As in transformers, a stored head wins even where the config says that it is tied.
    if (!spec_.tied_head || tensors_.has("lm_head.weight")) {
      weights.head = linear("lm_head", spec_.vocab_size, hidden_, Role::kHead);
    }
    return weights;
  }

  DraftWeights draft_head() {
    const std::string prefix = "mtp.";
    DraftWeights weights;
    if (spec_.hyper.streams > 0) {
      weights.token_in = linear(prefix + "fc_embedding", hidden_, hidden_, Role::kAttention);
      weights.hidden_in = linear(prefix + "fc_hidden", hidden_, hidden_, Role::kAttention);
    } else {
      const Weight both = linear(prefix + "fc", hidden_, 2 * hidden_, Role::kAttention);
      weights.token_in = both.slice_cols(0, hidden_);
      weights.hidden_in = both.slice_cols(hidden_, hidden_);
    }
    weights.token_norm = norm(prefix + "pre_fc_norm_embedding", hidden_);
    weights.hidden_norm = norm(prefix + "pre_fc_norm_hidden", spec_.residual_width());
    weights.layer = layer(prefix + "layers.0.", spec_.draft_layer());
    weights.head_input = head_input(prefix);
    return weights;
  }

 private:
  std::string trunk_prefix() const {
    const bool nested = tensors_.has("model.language_model.embed_tokens.weight") ||
                        tensors_.has("model.language_model.norm.weight");
    return nested ? "model.language_model." : "model.";
  }

  Weight vector(const std::string& name, int size) {
    return tensors_.take(name, {size}, Role::kVector);
  }

  Weight norm(const std::string& module, int size) {
    Weight weight = vector(module + ".weight", size);
    weight.offset = spec_.zero_centred_norms ? 1 : 0;
    return weight;
  }

  Weight linear(const std::string& module, int rows, int cols, Role role, bool bias = false) {
    Weight weight = tensors_.take(module + ".weight", {rows, cols}, role);
    if (bias) weight.bias = std::make_shared<Weight>(vector(module + ".bias", rows));
    return weight;
  }

  InputWeights input(const std::string& plain, const std::string& module, bool injects = true) {
    const HyperConnectionSpec& spec = spec_.hyper;
    if (spec.streams == 0) return {norm(plain, hidden_)};
    const auto matrix = [&](const char* name, int rows, int cols) {
      return linear(module + name, rows, cols, Role::kHyperConnection);
    };
    return {norm(module + ".hc_norm", spec.width()),
            matrix(".input_mix_weight_down", spec.rank, spec.width()),
            matrix(".input_mix_weight_up", spec.width(), spec.rank),
            injects ? matrix(".block_inject_weight", spec.streams, spec.width()) : Weight()};
  }

  InputWeights head_input(const std::string& prefix) {
    return input(prefix + "norm", prefix + "hyper_connection_mixer", /*injects=*/false);
  }

  PleWeights ple(const std::string& prefix) {
    const PleSpec& spec = spec_.ple;
    const int width = spec_.hyper.width();
    PleWeights weights;
    // As in transformers, stored constants win over those that the config implies.
    const std::string embedding = prefix + "ple_embedding.";
    NgramHash& hash = weights.hash = implied_ngram_hash(spec, spec_.vocab_size, ple_layers_++);
    const int rows = hash.table_rows(spec);
    for (const auto& [name, values] : {std::pair("layer_multipliers", &hash.multipliers),
                                       std::pair("ngram_heads_vocab_sizes", &hash.head_rows),
                                       std::pair("ngram_heads_offsets", &hash.head_offsets)}) {
      auto stored = tensors_.take_integers(embedding + name, static_cast<int>(values->size()));
      if (!stored.empty()) *values = std::move(stored);
    }
    hash.check(embedding + "ngram_embedding", rows);
    weights.table = ngram_table(embedding + "ngram_embedding", rows);
    weights.key = linear(prefix + "key_proj", width, spec.embed_dim, Role::kPle);
    weights.value = linear(prefix + "value_proj", hidden_, spec.embed_dim, Role::kPle);
    weights.key_norm = norm(prefix + "norm_key", width);
    weights.query_norm = norm(prefix + "norm_query", width);
    weights.conv_norm = norm(prefix + "norm_conv", width);
    weights.conv =
        tensors_.take(prefix + "conv1d.weight", {width, 1, spec.conv_width}, Role::kVector);
    return weights;
  }

  std::vector<Weight> ngram_table(const std::string& module, int rows) {
    const int cols = spec_.ple.head_dim();
    if (tensors_.has(module + ".weight")) return {linear(module, rows, cols, Role::kNgramTable)};
    const auto per_shard = static_cast<int>(ceil_div<int64_t>(rows, spec_.ple.shards));
    std::vector<Weight> shards;
    for (int left = rows; left > 0; left -= per_shard) {
      shards.push_back(linear(concat(module, ".shard_", shards.size()), std::min(per_shard, left),
                              cols, Role::kNgramTable));
    }
    return shards;
  }

  LayerWeights layer(const std::string& prefix, const LayerSpec& kind) {
    LayerWeights layer;
    if (kind.has_ple) layer.ple = ple(prefix + "ple.");
    layer.mixer_input = input(prefix + "input_layernorm", prefix + "attn_hyper_connection");
    if (kind.mixer == Mixer::kAttention) {
      layer.attention = attention(prefix + "self_attn.");
    } else {
      layer.delta = delta(prefix + "linear_attn.");
    }
    layer.feed_forward_input =
        input(prefix + "post_attention_layernorm", prefix + "mlp_hyper_connection");
    if (kind.feed_forward == FeedForward::kMoe) {
      const bool granite = spec_.type == "granitemoe";
      layer.moe = moe(prefix + (granite ? "block_sparse_moe." : "mlp."));
    } else {
      layer.dense = ffn(prefix + "mlp.", spec_.dense_width, Role::kDenseFfn, spec_.dense_bias);
    }
    return layer;
  }

  AttentionWeights attention(const std::string& prefix) {
    const AttentionSpec& spec = spec_.attention;
    const auto project = [&](const char* name, int rows, int cols) {
      return linear(prefix + name, rows, cols, Role::kAttention, spec.bias);
    };
    AttentionWeights weights;
    weights.q = project("q_proj", spec.key_offset(), hidden_);
    weights.k = project("k_proj", spec.kv_width(), hidden_);
    weights.v = project("v_proj", spec.kv_width(), hidden_);
    weights.out = project("o_proj", hidden_, spec.output_width());
    if (spec.qk_norm != QkNorm::kNone) {
      const bool per_head = spec.qk_norm == QkNorm::kPerHead;
      weights.q_norm = norm(prefix + "q_norm", per_head ? spec.head_dim : spec.output_width());
      weights.k_norm = norm(prefix + "k_norm", per_head ? spec.head_dim : spec.kv_width());
    }
    if (const IndexerSpec& indexer = spec.indexer; indexer.heads > 0) {
      const Weight both = linear(prefix + "indexer.index_qk_proj", indexer.projected_width(),
                                 hidden_, Role::kIndexer);
      weights.index_q = both.slice_rows(0, both.rows - indexer.head_dim);
      weights.index_k = both.slice_rows(weights.index_q.rows, indexer.head_dim);
      weights.index_q_norm = norm(prefix + "indexer.q_layernorm", indexer.head_dim);
      weights.index_k_norm = norm(prefix + "indexer.k_layernorm", indexer.head_dim);
    }
    return weights;
  }

  DeltaWeights delta(const std::string& prefix) {
    const DeltaSpec& spec = spec_.delta;
    const auto project = [&](const char* name, int rows, Role role) {
      return linear(prefix + "in_proj_" + name, rows, hidden_, role);
    };
    DeltaWeights weights;
    if (spec_.type == "qwen3_next") {
      const int rows = spec.conv_channels() + spec.output_width();
      split_inputs_by_key_head(spec, project("qkvz", rows, Role::kDeltaNet), weights);
      split_gates_by_key_head(spec, project("ba", 2 * spec.value_heads, Role::kDeltaGates),
                              weights);
    } else {
      split_contiguous_inputs(spec, project("qkv", spec.conv_channels(), Role::kDeltaNet), weights);
      weights.z = project("z", spec.output_width(), Role::kDeltaNet);
      weights.b = project("b", spec.value_heads, Role::kDeltaGates);
      weights.a = project("a", spec.value_heads, Role::kDeltaGates);
    }
    weights.out = linear(prefix + "out_proj", hidden_, spec.output_width(), Role::kDeltaNet);
    weights.conv = tensors_.take(prefix + "conv1d.weight",
                                 {spec.conv_channels(), 1, spec.conv_width}, Role::kVector);
    weights.a_log = vector(prefix + "A_log", spec.value_heads);
    weights.dt_bias = vector(prefix + "dt_bias", spec.value_heads);
    weights.norm = vector(prefix + "norm.weight", spec.value_dim);  // never zero-centred
    return weights;
  }

  FfnWeights ffn(const std::string& prefix, int width, Role role, bool bias = false,
                 const FfnNames& names = kUsualNames) {
    return {linear(prefix + names.gate, width, hidden_, role, bias),
            linear(prefix + names.up, width, hidden_, role, bias),
            linear(prefix + names.down, hidden_, width, role, bias)};
  }

  MoeWeights moe(const std::string& prefix) {
    const MoeSpec& spec = spec_.moe;
    MoeWeights weights;
    const char* router = tensors_.has(prefix + "router.layer.weight") ? "router.layer" : "gate";
    weights.router = linear(prefix + router, spec.experts, hidden_, Role::kRouter);
    weights.experts = experts(prefix);
    if (spec.shared_width > 0) {
      weights.shared = ffn(prefix + "shared_expert.", spec.shared_width, Role::kSharedExpert);
      weights.shared_gate = linear(prefix + "shared_expert_gate", 1, hidden_, Role::kRouter);
    }
    return weights;
  }

  std::vector<FfnWeights> experts(const std::string& prefix) {
    for (const auto& [gate_up, down] : {std::pair("experts.gate_up_proj", "experts.down_proj"),
                                        std::pair("input_linear.weight", "output_linear.weight")}) {
      if (tensors_.has(prefix + gate_up) || tensors_.has(prefix + down)) {
        return stacked_experts(prefix + gate_up, prefix + down);
      }
    }
    std::vector<FfnWeights> experts;
    experts.reserve(spec_.moe.experts);
    const FfnNames& names =
        tensors_.has(prefix + "experts.0.w1.weight") ? kGraniteNames : kUsualNames;
    for (int expert = 0; expert < spec_.moe.experts; ++expert) {
      experts.push_back(ffn(concat(prefix, "experts.", expert, '.'), spec_.moe.width,
                            Role::kExperts, /*bias=*/false, names));
    }
    return experts;
  }

  std::vector<FfnWeights> stacked_experts(const std::string& gate_up_name,
                                          const std::string& down_name) {
    const int count = spec_.moe.experts;
    const int width = spec_.moe.width;
    const Weight gate_up =
        tensors_.take(gate_up_name, {count, int64_t{2} * width, hidden_}, Role::kExperts);
    const Weight down = tensors_.take(down_name, {count, hidden_, width}, Role::kExperts);
    std::vector<FfnWeights> experts;
    experts.reserve(count);
    for (int expert = 0; expert < count; ++expert) {
      experts.push_back({gate_up.slice_rows(2 * expert * width, width),
                         gate_up.slice_rows((2 * expert + 1) * width, width),
                         down.slice_rows(expert * hidden_, hidden_)});
    }
    return experts;
  }

  const ModelSpec& spec_;
  TensorProvider& tensors_;
  int hidden_;
  int ple_layers_ = 0;  // described so far
};

template <typename Visit, typename... Weights>
void visit_present(Visit visit, Weights&... weights) {
  ((weights.present() ? visit(weights) : void()), ...);
}

// These are templates only so that one body serves const and mutable weights.
template <typename Input, typename Visit>
void visit_input(Input& input, Visit visit) {
  visit_present(visit, input.norm, input.down, input.up, input.inject);
}

template <typename Layer, typename Visit>
void visit_layer(Layer& layer, Visit visit) {
  const auto visit_ffn = [&](auto& ffn) { visit_present(visit, ffn.gate, ffn.up, ffn.down); };
  auto& attention = layer.attention;
  auto& delta = layer.delta;
  auto& ple = layer.ple;
  for (auto& shard : ple.table) visit(shard);
  visit_present(visit, ple.key, ple.value, ple.key_norm, ple.query_norm, ple.conv_norm, ple.conv);
  visit_input(layer.mixer_input, visit);
  visit_input(layer.feed_forward_input, visit);
  visit_present(visit, layer.moe.router, layer.moe.shared_gate);
  visit_present(visit, attention.index_q, attention.index_k, attention.index_q_norm,
                attention.index_k_norm);
  visit_present(visit, attention.q, attention.k, attention.v, attention.out, attention.q_norm,
                attention.k_norm);
  visit_present(visit, delta.q, delta.k, delta.v, delta.z, delta.b, delta.a, delta.out);
  visit_present(visit, delta.conv, delta.a_log, delta.dt_bias, delta.norm);
  visit_ffn(layer.dense);
  visit_ffn(layer.moe.shared);
  for (auto& expert : layer.moe.experts) visit_ffn(expert);
}

template <typename Model, typename Visit>
void visit_model(Model& model, Visit visit) {
  visit_present(visit, model.embedding, model.head);
  visit_input(model.head_input, visit);
  for (auto& layer : model.layers) visit_layer(layer, visit);
}

template <typename Head, typename Visit>
void visit_draft_head(Head& head, Visit visit) {
  visit_present(visit, head.token_norm, head.hidden_norm, head.token_in, head.hidden_in);
  visit_input(head.head_input, visit);
  visit_layer(head.layer, visit);
}

}  // namespace

void LayerWeights::for_each(FunctionRef<void(const Weight&)> visit) const {
  visit_layer(*this, visit);
}

void ModelWeights::for_each(FunctionRef<void(const Weight&)> visit) const {
  visit_model(*this, visit);
}

void ModelWeights::update_each(FunctionRef<void(Weight&)> update) { visit_model(*this, update); }

void DraftWeights::for_each(FunctionRef<void(const Weight&)> visit) const {
  visit_draft_head(*this, visit);
}

void DraftWeights::update_each(FunctionRef<void(Weight&)> update) {
  visit_draft_head(*this, update);
}

void split_contiguous_inputs(const DeltaSpec& spec, const Weight& qkv, DeltaWeights& weights) {
  weights.q = qkv.slice_rows(0, spec.key_width());
  weights.k = qkv.slice_rows(spec.key_width(), spec.key_width());
  weights.v = qkv.slice_rows(2 * spec.key_width(), spec.output_width());
}

void split_inputs_by_key_head(const DeltaSpec& spec, const Weight& qkvz, DeltaWeights& weights) {
  const int heads = spec.key_heads;
  const int values = spec.output_width() / heads;
  const int stride = qkvz.rows / heads;
  weights.q = qkvz.strided_rows(0, spec.key_dim, stride, heads);
  weights.k = qkvz.strided_rows(spec.key_dim, spec.key_dim, stride, heads);
  weights.v = qkvz.strided_rows(2 * spec.key_dim, values, stride, heads);
  weights.z = qkvz.strided_rows(2 * spec.key_dim + values, values, stride, heads);
}

void split_gates_by_key_head(const DeltaSpec& spec, const Weight& ba, DeltaWeights& weights) {
  const int ratio = spec.value_heads / spec.key_heads;
  weights.b = ba.strided_rows(0, ratio, 2 * ratio, spec.key_heads);
  weights.a = ba.strided_rows(ratio, ratio, 2 * ratio, spec.key_heads);
}

DraftWeights describe_draft_head(const ModelSpec& spec, TensorProvider& tensors) {
  return Describer(spec, tensors).draft_head();
}

ModelWeights describe_weights(const ModelSpec& spec, TensorProvider& tensors) {
  return Describer(spec, tensors).model();
}

}  // namespace sluice
