#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/ngram_hash.h"
#include "checkpoint/weight.h"
#include "spec/model_spec.h"

namespace sluice {

struct AttentionWeights {
  Weight q, k, v, out;
  Weight q_norm, k_norm;
  Weight index_q, index_k, index_q_norm, index_k_norm;
};

struct DeltaWeights {
  Weight q, k, v, z, b, a, out;
  Weight conv;  // [channels, width]; the last tap is the current token's
  Weight a_log, dt_bias, norm;
};

struct FfnWeights {
  Weight gate, up, down;
};

struct MoeWeights {
  // What scores a token: the router, and then the shared expert's gate if there is one.
  std::vector<Weight> gates() const {
    return shared_gate.present() ? std::vector{router, shared_gate} : std::vector{router};
  }

  Weight router;
  Weight shared_gate;  // [1, hidden]
  std::vector<FfnWeights> experts;
  FfnWeights shared;
};

// What makes a block's input from the residual. Only hyper-connections have the matrices, and the
// last of them injects nothing.
struct InputWeights {
  Weight norm;
  Weight down = {}, up = {}, inject = {};
};

struct PleWeights {
  NgramHash hash;
  std::vector<Weight> table;  // in shards, none longer than the first
  Weight key, value;
  Weight key_norm, query_norm, conv_norm;
  Weight conv;  // [channels, width]; the last tap is the current token's
};

// Holds one mixer and one feed-forward, as its LayerSpec says; the others are not present.
struct LayerWeights {
  PleWeights ple;
  InputWeights mixer_input;
  AttentionWeights attention;
  DeltaWeights delta;
  InputWeights feed_forward_input;
  FfnWeights dense;
  MoeWeights moe;

  void for_each(FunctionRef<void(const Weight&)> visit) const;
};

// A model's weights in one layout, whatever the family and however its files arrange them.
struct ModelWeights {
  Weight embedding;
  std::vector<LayerWeights> layers;
  InputWeights head_input;
  Weight head;  // not present if the embedding serves

  void for_each(FunctionRef<void(const Weight&)> visit) const;
  void update_each(FunctionRef<void(Weight&)> update);
};

// The MTP head. From a position's hidden state and the next token, it predicts the token after.
struct DraftWeights {
  Weight token_norm, hidden_norm;
  Weight token_in, hidden_in;
  LayerWeights layer;
  InputWeights head_input;

  void for_each(FunctionRef<void(const Weight&)> visit) const;
  void update_each(FunctionRef<void(Weight&)> update);
};

using Shape = std::vector<int64_t>;

// Where tensors come from: a checkpoint's files, or thin air.
class TensorProvider {
 public:
  virtual ~TensorProvider() = default;
  virtual bool has(const std::string& name) const = 0;
  // The tensor as a matrix whose columns are its last axis. Throws unless it has this shape.
  virtual Weight take(const std::string& name, const Shape& shape, Role role) = 0;
  // Empty if they are not stored.
  virtual std::vector<int64_t> take_integers(const std::string& /*name*/, int /*count*/) {
    return {};
  }
};

// These cut DeltaNet's projections out of the matrices that hold several. By key head, a matrix has
// each head's rows together: [q, k, its v, its z], or [its b, its a].
void split_contiguous_inputs(const DeltaSpec& spec, const Weight& qkv, DeltaWeights& weights);
void split_inputs_by_key_head(const DeltaSpec& spec, const Weight& qkvz, DeltaWeights& weights);
void split_gates_by_key_head(const DeltaSpec& spec, const Weight& ba, DeltaWeights& weights);

// By transformers' names.
ModelWeights describe_weights(const ModelSpec& spec, TensorProvider& tensors);
DraftWeights describe_draft_head(const ModelSpec& spec, TensorProvider& tensors);

}  // namespace sluice
