#include "checkpoint/gguf/weights.h"

#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice::gguf {
namespace {

// A_log, from the -exp(A_log) that is stored.
class DecayLogarithms : public RowSource {
 public:
  explicit DecayLogarithms(Weight rates) : rates_(std::move(rates)) {}

  void read(int64_t /*first_row*/, int /*count*/, void* values, float* /*scales*/) const override {
    auto* out = static_cast<float*>(values);
    for (const float rate : rates_.read_floats()) {
      if (std::isnan(rate) || rate > 0)
        throw CheckpointError(concat("tensor ", rates_.name, " holds a rate that is not negative"));
      *out++ = std::log(-rate);
    }
  }

 private:
  Weight rates_;
};

// Where each entry of [count, outer, inner, run] lies in [count, inner, outer, run].
std::vector<int> transposed_order(int count, int outer, int inner, int run) {
  std::vector<int> order(static_cast<size_t>(count) * outer * inner * run);
  for (int index = 0; int& place : order) {
    const int cell = index / run % (outer * inner);
    place = index++ + (cell % inner * outer + cell / inner - cell) * run;
  }
  return order;
}

// A weight that the converter may have joined to others by rows.
struct Part {
  const char* name;
  int rows;
  Weight& weight;
};

class Describer {
 public:
  Describer(const ModelSpec& spec, TensorProvider& tensors)
      : spec_(spec), tensors_(tensors), hidden_(spec.hidden_size) {}

  ModelWeights model() {
    ModelWeights weights;
    weights.embedding = linear("token_embd", spec_.vocab_size, hidden_, Role::kEmbedding);
    for (size_t index = 0; index < spec_.layers.size(); ++index)
      weights.layers.push_back(layer(concat("blk.", index, '.'), spec_.layers[index]));
    weights.head_input = input("output_norm", "output_hc", /*injects=*/false);
    if (has("output")) weights.head = linear("output", spec_.vocab_size, hidden_, Role::kHead);
    return weights;
  }

  DraftWeights draft_head() {
    const std::string block = concat("blk.", spec_.layers.size(), '.');
    const Weight both = linear(block + "nextn.eh_proj", hidden_, 2 * hidden_, Role::kAttention);
    const std::string final_norm = block + "nextn.shared_head_norm";
    return {.token_norm = norm(block + "nextn.enorm", hidden_),
            .hidden_norm = norm(block + "nextn.hnorm", spec_.residual_width()),
            .token_in = both.slice_cols(0, hidden_),
            .hidden_in = both.slice_cols(hidden_, hidden_),
            .layer = layer(block, spec_.draft_layer()),
            .head_input = input(has(final_norm) ? final_norm : "output_norm",
                                block + "nextn.hc_head", /*injects=*/false)};
  }

 private:
  bool has(const std::string& module) const { return tensors_.has(module + ".weight"); }

  Weight norm(const std::string& module, int size) {
    return tensors_.take(module + ".weight", {size}, Role::kVector);
  }

  Weight linear(const std::string& module, int rows, int cols, Role role, bool bias = false) {
    Weight weight = tensors_.take(module + ".weight", {rows, cols}, role);
    if (bias)
      weight.bias =
          std::make_shared<Weight>(tensors_.take(module + ".bias", {rows}, Role::kVector));
    return weight;
  }

  void take_parts(const std::string& block, const char* joined, std::initializer_list<Part> parts,
                  Role role, bool bias = false) {
    const int cols = role == Role::kHyperConnection ? spec_.hyper.width() : hidden_;
    if (!has(block + joined)) {
      for (const Part& part : parts)
        part.weight = linear(block + part.name, part.rows, cols, role, bias);
      return;
    }
    int rows = 0;
    for (const Part& part : parts) rows += part.rows;
    const Weight whole = linear(block + joined, rows, cols, role, bias);
    for (int first = 0; const Part& part : parts) {
      part.weight = whole.slice_rows(first, part.rows);
      if (bias)
        part.weight.bias = std::make_shared<Weight>(whole.bias->slice_cols(first, part.rows));
      first += part.rows;
    }
  }

  InputWeights input(const std::string& plain, const std::string& module, bool injects = true) {
    constexpr Role kRole = Role::kHyperConnection;
    const HyperConnectionSpec& spec = spec_.hyper;
    if (spec.streams == 0) return {norm(plain, hidden_)};
    InputWeights weights = {norm(module + "_norm", spec.width())};
    weights.up = linear(module + "_up", spec.width(), spec.rank, kRole);
    if (injects) {
      take_parts(module, "_down_inject",
                 {{"_down", spec.rank, weights.down}, {"_inject", spec.streams, weights.inject}},
                 kRole);
    } else {
      weights.down = linear(module + "_down", spec.rank, spec.width(), kRole);
    }
    return weights;
  }

  PleWeights ple(const std::string& block) {
    constexpr const char* kTable = "per_layer_token_embd";
    const PleSpec& spec = spec_.ple;
    const int width = spec_.hyper.width();
    const NgramHash hash = {
        tensors_.take_integers("qwen4exp.ple.layer_multipliers", spec.ngram_size),
        tensors_.take_integers("qwen4exp.ple.head_vocab_sizes", spec.heads()),
        tensors_.take_integers("qwen4exp.ple.head_offsets", spec.heads())};
    hash.check(kTable, spec.row_multiple);
    return {.hash = hash,
            .table = {linear(kTable, spec.row_multiple, spec.head_dim(), Role::kNgramTable)},
            .key = linear(block + "ple_key", width, spec.embed_dim, Role::kPle),
            .value = linear(block + "ple_value", hidden_, spec.embed_dim, Role::kPle),
            .key_norm = norm(block + "ple_norm_key", width),
            .query_norm = norm(block + "ple_norm_query", width),
            .conv_norm = norm(block + "ple_norm_conv", width),
            .conv = linear(block + "ple_conv1d", width, spec.conv_width, Role::kVector)};
  }

  LayerWeights layer(const std::string& block, const LayerSpec& kind) {
    LayerWeights layer;
    if (kind.has_ple) layer.ple = ple(block);
    layer.mixer_input = input(block + "attn_norm", block + "hc_attn");
    if (kind.mixer == Mixer::kAttention) {
      layer.attention = attention(block);
    } else {
      layer.delta = delta(block);
    }
    layer.feed_forward_input =
        input(block + (spec_.attention.output_gate ? "post_attention_norm" : "ffn_norm"),
              block + "hc_ffn");
    if (kind.feed_forward == FeedForward::kMoe) {
      layer.moe = moe(block);
    } else {
      layer.dense = ffn(block, "", spec_.dense_width, Role::kDenseFfn, spec_.dense_bias);
    }
    return layer;
  }

  AttentionWeights attention(const std::string& block) {
    const AttentionSpec& spec = spec_.attention;
    AttentionWeights weights;
    take_parts(block, "attn_qkv",
               {{"attn_q", spec.key_offset(), weights.q},
                {"attn_k", spec.kv_width(), weights.k},
                {"attn_v", spec.kv_width(), weights.v}},
               Role::kAttention, spec.bias);
    weights.out =
        linear(block + "attn_output", hidden_, spec.output_width(), Role::kAttention, spec.bias);
    if (spec.qk_norm != QkNorm::kNone) {
      const bool per_head = spec.qk_norm == QkNorm::kPerHead;
      weights.q_norm = norm(block + "attn_q_norm", per_head ? spec.head_dim : spec.output_width());
      weights.k_norm = norm(block + "attn_k_norm", per_head ? spec.head_dim : spec.kv_width());
    }
    if (const IndexerSpec& indexer = spec.indexer; indexer.heads > 0) {
      const int dim = indexer.head_dim;
      weights.index_q =
          linear(block + "indexer.q_proj", indexer.heads * dim, hidden_, Role::kIndexer);
      weights.index_k = linear(block + "indexer.k_proj", dim, hidden_, Role::kIndexer);
      weights.index_q_norm = norm(block + "indexer.q_norm", dim);
      weights.index_k_norm = norm(block + "indexer.k_norm", dim);
    }
    if (spec_.type == "llama" || spec_.type == "granitemoe") {
      // The two values that RoPE turns together are stored side by side.
      weights.q = weights.q.gather_rows(transposed_order(spec.heads, 2, spec.head_dim / 2, 1));
      weights.k = weights.k.gather_rows(transposed_order(spec.kv_heads, 2, spec.head_dim / 2, 1));
    }
    return weights;
  }

  DeltaWeights delta(const std::string& block) {
    const DeltaSpec& spec = spec_.delta;
    const int heads = spec.value_heads;
    DeltaWeights weights;
    if (has(block + "ssm_in")) {
      const int rows = spec.conv_channels() + spec.output_width();
      split_inputs_by_key_head(spec, linear(block + "ssm_in", rows, hidden_, Role::kDeltaNet),
                               weights);
    } else {
      Weight qkv;
      take_parts(
          block, "attn_qkv_gate",
          {{"attn_qkv", spec.conv_channels(), qkv}, {"attn_gate", spec.output_width(), weights.z}},
          Role::kDeltaNet);
      split_contiguous_inputs(spec, qkv, weights);
    }
    if (has(block + "ssm_ba")) {
      split_gates_by_key_head(spec, linear(block + "ssm_ba", 2 * heads, hidden_, Role::kDeltaGates),
                              weights);
    } else {
      take_parts(block, "ssm_beta_alpha",
                 {{"ssm_beta", heads, weights.b}, {"ssm_alpha", heads, weights.a}},
                 Role::kDeltaGates);
    }
    weights.out = linear(block + "ssm_out", hidden_, spec.output_width(), Role::kDeltaNet);
    weights.conv =
        linear(block + "ssm_conv1d", spec.conv_channels(), spec.conv_width, Role::kVector);
    weights.dt_bias = tensors_.take(block + "ssm_dt.bias", {heads}, Role::kVector);
    weights.norm = norm(block + "ssm_norm", spec.value_dim);
    weights.a_log = tensors_.take(block + "ssm_a", {heads}, Role::kVector);
    weights.a_log.source = std::make_shared<DecayLogarithms>(weights.a_log);
    weights.a_log.stored = weights.a_log.format = DType::kF32;
    if (spec_.type != "qwen3_next" && heads != spec.key_heads) regroup_value_heads(weights);
    return weights;
  }

  // The file has the first value head of every key head, then the second of each, and so on.
  void regroup_value_heads(DeltaWeights& weights) const {
    const DeltaSpec& spec = spec_.delta;
    const int ratio = spec.value_heads / spec.key_heads;
    const std::vector<int> heads = transposed_order(1, spec.key_heads, ratio, 1);
    const std::vector<int> values = transposed_order(1, spec.key_heads, ratio, spec.value_dim);
    std::vector<int> channels(2 * static_cast<size_t>(spec.key_width()));
    std::iota(channels.begin(), channels.end(), 0);
    for (const int value : values) channels.push_back(2 * spec.key_width() + value);

    for (Weight* weight : {&weights.v, &weights.z}) *weight = weight->gather_rows(values);
    for (Weight* weight : {&weights.b, &weights.a}) *weight = weight->gather_rows(heads);
    for (Weight* weight : {&weights.a_log, &weights.dt_bias})
      *weight = weight->gather_cols(heads, 1);
    weights.conv = weights.conv.gather_rows(channels);
    weights.out = weights.out.gather_cols(heads, spec.value_dim);
  }

  FfnWeights ffn(const std::string& block, const char* suffix, int width, Role role,
                 bool bias = false) {
    return {linear(concat(block, "ffn_gate", suffix), width, hidden_, role, bias),
            linear(concat(block, "ffn_up", suffix), width, hidden_, role, bias),
            linear(concat(block, "ffn_down", suffix), hidden_, width, role, bias)};
  }

  MoeWeights moe(const std::string& block) {
    const MoeSpec& spec = spec_.moe;
    const auto stack = [&](const char* name, int rows, int cols) {
      return tensors_.take(concat(block, name, ".weight"), {spec.experts, rows, cols},
                           Role::kExperts);
    };
    const bool is_joined = has(block + "ffn_gate_up_exps");
    const int stride = is_joined ? 2 * spec.width : spec.width;
    const Weight gate = stack(is_joined ? "ffn_gate_up_exps" : "ffn_gate_exps", stride, hidden_);
    const Weight up = is_joined ? gate : stack("ffn_up_exps", stride, hidden_);
    const Weight down = stack("ffn_down_exps", hidden_, spec.width);

    MoeWeights weights;
    weights.router = linear(block + "ffn_gate_inp", spec.experts, hidden_, Role::kRouter);
    for (int expert = 0; expert < spec.experts; ++expert) {
      weights.experts.push_back({gate.slice_rows(expert * stride, spec.width),
                                 up.slice_rows((expert + 1) * stride - spec.width, spec.width),
                                 down.slice_rows(expert * hidden_, hidden_)});
    }
    if (spec.shared_width > 0) {
      weights.shared = ffn(block, "_shexp", spec.shared_width, Role::kSharedExpert);
      weights.shared_gate = linear(block + "ffn_gate_inp_shexp", 1, hidden_, Role::kRouter);
    }
    return weights;
  }

  const ModelSpec& spec_;
  TensorProvider& tensors_;
  int hidden_;
};

}  // namespace

ModelWeights describe_weights(const ModelSpec& spec, TensorProvider& tensors) {
  return Describer(spec, tensors).model();
}

bool has_draft_head(const ModelSpec& spec, const TensorProvider& tensors) {
  return tensors.has(concat("blk.", spec.layers.size(), ".nextn.eh_proj.weight"));
}

DraftWeights describe_draft_head(const ModelSpec& spec, TensorProvider& tensors) {
  return Describer(spec, tensors).draft_head();
}

}  // namespace sluice::gguf
