#pragma once

#include "backend/cuda/kernels/views.h"
#include "spec/model_spec.h"

namespace sluice::cuda {

// One layer, for one step. See AttentionSpec for the settings.
struct AttentionView {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int padded_dim = 0;  // 64, 128 or 256
  bool output_gate = false;
  QkNorm qk_norm = QkNorm::kNone;
  float norm_eps = 0;
  float clip = 0;
  float score_scale = 0;
  float rope_scale = 1;
  int rope_pairs = 0;
  const float* rope_frequencies = nullptr;
  const int* rope_axes = nullptr;  // null if all are 0
  const float* q_norm = nullptr;   // [1 or heads, padded_dim]
  const float* k_norm = nullptr;

  // [pages, kv_heads, keys | values]. Keys are tiles of [64 tokens, 64 dims], and values tiles of
  // [64 dims, 64 tokens], so both products read them along their rows.
  char* pages = nullptr;

  Bf16* queries = nullptr;  // [rows, heads, padded_dim]
  // Each split leaves its own average of values, and the base-2 logarithm of that average's weight.
  Bf16* averages = nullptr;      // [split rows, heads, padded_dim]
  float* log_weights = nullptr;  // [split rows, heads]

  constexpr int group() const { return heads / kv_heads; }
  constexpr int query_stride() const { return output_gate ? 2 * head_dim : head_dim; }
  constexpr int half_page_bytes() const { return padded_dim * kLineBytes; }
  constexpr char* keys(int64_t page, int kv_head) const {
    return pages + (page * kv_heads + kv_head) * 2 * half_page_bytes();
  }
};

// Norms and turns queries and keys, and stores keys and values in their pages.
void prepare_attention(const Gpu& gpu, const StepView& step, const AttentionView& layer,
                       Rows<Bf16> projected);

void attend(const Gpu& gpu, const StepView& step, const AttentionView& layer);

// Merges the splits and applies the output gate.
void finish_attention(const Gpu& gpu, const StepView& step, const AttentionView& layer,
                      Rows<Bf16> projected, const EncodedRows& out);

}  // namespace sluice::cuda
