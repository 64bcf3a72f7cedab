#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

enum class QkNorm { kNone, kPerHead, kWholeProjection };

// Qwen Sparse Attention. The indexer scores blocks of keys, and a query attends only to the best
// of them and to the tokens of its own unfinished block.
struct IndexerSpec {
  int heads = 0;  // of queries, which share one key; 0: attention is dense
  int head_dim = 0;
  int budget = 0;          // tokens in the chosen blocks
  int compress_ratio = 1;  // tokens in a block

  int projected_width() const { return (heads + 1) * head_dim; }
  int chosen_blocks() const { return budget / compress_ratio; }
  // Earlier positions have no more whole blocks than may be chosen.
  int first_sparse_position() const { return heads > 0 ? budget + compress_ratio - 1 : INT32_MAX; }
  int attended_keys(int position) const {
    return position < first_sparse_position() ? position + 1
                                              : budget + (position + 1) % compress_ratio;
  }
  bool operator==(const IndexerSpec&) const = default;
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool output_gate = false;
  bool bias = false;
  QkNorm qk_norm = QkNorm::kNone;
  float norm_eps = 0;
  float clip = 0;  // bounds q, k and v after the norm; 0 is off
  float score_scale = 0;
  // Value j of a head pairs with value j + n, for n frequencies; the values past 2n do not turn.
  std::vector<float> rope_frequencies;
  std::vector<int> rope_axes;  // of the RotaryPosition, for each frequency; empty if all are 0
  float rope_scale = 1;        // multiplies cosine and sine
  IndexerSpec indexer;

  int rope_axis(size_t pair) const { return rope_axes.empty() ? 0 : rope_axes[pair]; }

  // A projected row is [heads x (query, gate if any) | keys | values | the indexer's queries
  // and key].
  int query_stride() const { return output_gate ? 2 * head_dim : head_dim; }
  int key_offset() const { return heads * query_stride(); }
  int kv_width() const { return kv_heads * head_dim; }
  int value_offset() const { return key_offset() + kv_width(); }
  int indexer_offset() const { return value_offset() + kv_width(); }
  int projected_width() const { return indexer_offset() + indexer.projected_width(); }
  int output_width() const { return heads * head_dim; }
  bool operator==(const AttentionSpec&) const = default;
};

inline constexpr int kMaxConvWidth = 16;

struct DeltaSpec {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int conv_width = 0;
  float norm_eps = 0;
  bool sigmoid_gate = false;  // on the output, in place of SiLU

  // A projected row is [q | k | v | z | b | a]. The convolution covers q, k and v.
  int key_width() const { return key_heads * key_dim; }
  int output_width() const { return value_heads * value_dim; }
  int conv_channels() const { return 2 * key_width() + output_width(); }
  int z_offset() const { return conv_channels(); }
  int b_offset() const { return z_offset() + output_width(); }
  int a_offset() const { return b_offset() + value_heads; }
  int projected_width() const { return a_offset() + value_heads; }
  bool operator==(const DeltaSpec&) const = default;
};

struct MoeSpec {
  int experts = 0;
  int top_k = 0;
  int width = 0;
  int shared_width = 0;     // 0: no shared expert
  bool renormalize = true;  // whether the chosen experts' probabilities are scaled to sum to 1

  // The experts that a token passes through, the shared one last.
  int active_experts() const { return top_k + (shared_width > 0 ? 1 : 0); }
  bool operator==(const MoeSpec&) const = default;
};

// The residual as several streams. Learned gates mix them into each block's input, in place of a
// norm, and weight the block's output as it joins each of them.
struct HyperConnectionSpec {
  int streams = 0;  // 0: the residual is plain
  int hidden_size = 0;
  int rank = 0;  // of the mixing gates
  float norm_eps = 0;

  int width() const { return streams * hidden_size; }
  bool operator==(const HyperConnectionSpec&) const = default;
};

inline constexpr int kMaxNgramSize = 8;

// Per-layer embeddings (PLE). Hashes of the n-grams that end at a token pick rows of a table, which
// join the streams through a gate and a dilated convolution.
struct PleSpec {
  int ngram_size = 0;  // the longest, and also the convolution's dilation
  int heads_per_ngram = 0;
  int embed_dim = 0;  // of all heads together
  int conv_width = 0;
  int eos_token = 0;  // no n-gram reaches back past it
  // The hash and the table's layout follow from these.
  int min_head_rows = 0;
  int row_multiple = 1;
  int shards = 1;
  int seed = 0;

  int heads() const { return (ngram_size - 1) * heads_per_ngram; }
  int head_dim() const { return embed_dim / heads(); }
  int conv_history() const { return (conv_width - 1) * ngram_size; }
  bool operator==(const PleSpec&) const = default;
};

// The ops that a device may lack.
inline constexpr std::string_view kHyperConnectionOp = "hyper-connections";
inline constexpr std::string_view kIndexerOp = "the attention indexer";
inline constexpr std::string_view kPleOp = "n-gram embeddings";
inline constexpr std::string_view kSigmoidGateOp = "DeltaNet's sigmoid gate";

enum class Mixer { kAttention, kGatedDelta };
enum class FeedForward { kDense, kMoe };

struct LayerSpec {
  Mixer mixer = Mixer::kAttention;
  FeedForward feed_forward = FeedForward::kDense;
  bool has_ple = false;

  bool operator==(const LayerSpec&) const = default;
};

// Everything about a model's mathematics. Every supported family is a setting of this.
struct ModelSpec {
  std::string type;
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  bool tied_head = false;
  float norm_eps = 0;
  bool zero_centred_norms = false;  // the stored weight w stands for 1 + w
  float embedding_scale = 1;
  float residual_scale = 1;  // on every branch, as it joins the residual stream
  float logit_scale = 1;

  std::vector<LayerSpec> layers;
  AttentionSpec attention;
  DeltaSpec delta;
  int dense_width = 0;
  bool dense_bias = false;
  MoeSpec moe;
  HyperConnectionSpec hyper;
  PleSpec ple;
  bool declares_draft_head = false;

  LayerSpec draft_layer() const { return {Mixer::kAttention, layers.back().feed_forward}; }
  int count(Mixer mixer) const;
  int count(FeedForward feed_forward) const;
  int ple_layers() const;
  std::vector<std::string_view> optional_ops() const;
  int residual_width() const { return hyper.streams > 0 ? hyper.width() : hidden_size; }
  // The most columns that come out of a branch's first matrix, and that go into its last.
  int widest_projection() const;
  int widest_branch() const;
  bool operator==(const ModelSpec&) const = default;
};

}  // namespace sluice
