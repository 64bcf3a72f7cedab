#pragma once

#include <vector>

#include "backend/ascend/context.h"
#include "backend/backend.h"

namespace sluice::ascend {

// What all attention layers need to know of a step.
struct AttentionTables {
  // One launch: neighbouring sequences of one row each, or one sequence of several.
  struct Batch {
    int first_row = 0;
    int rows = 0;
    bool is_causal = false;
    aclnn::Ints lengths;  // the keys of each sequence
    Tensor pages;         // [sequences, pages]
  };

  AttentionTables(Context& context, const AttentionSpec& spec, const Step& step);

  Tensor cache_rows;  // [rows, 1]
  // [rows, 1, 2, pairs]: what a pair's first and second value add to each of the two.
  Tensor first_turn;
  Tensor second_turn;
  std::vector<Batch> batches;
};

// Of the page table, if one launch takes the whole step and each sequence has one row; or else 0.
int decode_table_width(const Context& context, const Step& step);

// The fixed triangle from which the operator cuts its causal masks.
Tensor make_causal_mask(Context& context);

class AscendAttention : public Attention {
 public:
  AscendAttention(Context& context, AttentionSpec spec, const AttentionWeights& weights,
                  CacheStore& cache, Tensor causal_mask);

  const AttentionSpec& spec() const { return spec_; }
  // The keys and values go to their pages, where `apply` finds them.
  void store(const AttentionTables& tables, const Tensor& projected);
  void apply(const AttentionTables& tables, const Tensor& projected, const Tensor& out);

 private:
  // From [rows, heads, head_dim] to contiguous stored heads, perhaps in place.
  Tensor norm_and_clip(const Tensor& heads, const Tensor& gamma) const;
  void rotate(const AttentionTables& tables, const Tensor& heads) const;
  void attend(const AttentionTables::Batch& batch, const Tensor& queries, const Tensor& out) const;

  Context& context_;
  AttentionSpec spec_;
  int stored_dim_;  // of a head, padded with zeros
  Tensor causal_mask_;
  Tensor q_norm_, k_norm_;
  Tensor keys_, values_;  // [pages, page tokens, kv_heads * stored_dim_]
};

}  // namespace sluice::ascend
