#include "checkpoint/model_weights.h"

#include <initializer_list>
#include <utility>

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
    weights.final_norm = norm(trunk + "norm", hidden_);
    // As in transformers, a stored head wins even where the config says that it is tied.
    if (!spec_.tied_head || tensors_.has("lm_head.weight")) {
      weights.head = linear("lm_head", spec_.vocab_size, hidden_, Role::kHead);
    }
    return weights;
  }

  DraftWeights draft_head() {
    const std::string prefix = "mtp.";
    const Weight both = linear(prefix + "fc", hidden_, 2 * hidden_, Role::kAttention);
    return {.token_norm = norm(prefix + "pre_fc_norm_embedding", hidden_),
            .hidden_norm = norm(prefix + "pre_fc_norm_hidden", hidden_),
            .token_in = both.slice_cols(0, hidden_),
            .hidden_in = both.slice_cols(hidden_, hidden_),
            .layer = layer(prefix + "layers.0.", spec_.draft_layer()),
            .final_norm = norm(prefix + "norm", hidden_)};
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

  LayerWeights layer(const std::string& prefix, const LayerSpec& kind) {
    LayerWeights layer;
    layer.mixer_norm = norm(prefix + "input_layernorm", hidden_);
    if (kind.mixer == Mixer::kAttention) {
      layer.attention = attention(prefix + "self_attn.");
    } else {
      layer.delta = delta(prefix + "linear_attn.");
    }
    layer.feed_forward_norm = norm(prefix + "post_attention_layernorm", hidden_);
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
};

template <typename Visit, typename... Weights>
void visit_present(Visit visit, Weights&... weights) {
  ((weights.present() ? visit(weights) : void()), ...);
}

// These are templates only so that one body serves const and mutable weights.
template <typename Layer, typename Visit>
void visit_layer(Layer& layer, Visit visit) {
  const auto visit_ffn = [&](auto& ffn) { visit_present(visit, ffn.gate, ffn.up, ffn.down); };
  auto& attention = layer.attention;
  auto& delta = layer.delta;
  visit_present(visit, layer.mixer_norm, layer.feed_forward_norm, layer.moe.router,
                layer.moe.shared_gate);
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
  visit_present(visit, model.embedding, model.final_norm, model.head);
  for (auto& layer : model.layers) visit_layer(layer, visit);
}

template <typename Head, typename Visit>
void visit_draft_head(Head& head, Visit visit) {
  visit_present(visit, head.token_norm, head.hidden_norm, head.token_in, head.hidden_in,
                head.final_norm);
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
