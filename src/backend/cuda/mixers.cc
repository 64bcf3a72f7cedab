#include "backend/cuda/mixers.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sluice::cuda {
namespace {

std::vector<float> padded_taps(const Weight& conv) {
  const std::vector<float> stored = conv.read_floats();
  std::vector<float> taps(size_t{kDeltaConvWidth} * conv.rows);
  for (size_t channel = 0; channel < stored.size() / conv.cols; ++channel) {
    std::copy_n(&stored[channel * conv.cols], conv.cols,
                &taps[(channel + 1) * kDeltaConvWidth - conv.cols]);
  }
  return taps;
}

std::vector<float> exponentials(const Weight& logarithms) {
  std::vector<float> values = logarithms.read_floats();
  for (float& value : values) value = std::exp(value);
  return values;
}

}  // namespace

CudaAttention::CudaAttention(Context& context, const AttentionSpec& spec,
                             const AttentionWeights& weights)
    : context_(context),
      rope_frequencies_(context.copy_of(spec.rope_frequencies)),
      q_norm_(context.copy_of(weights.q_norm.read_floats())),
      k_norm_(context.copy_of(weights.k_norm.read_floats())),
      view_{.heads = spec.heads,
            .kv_heads = spec.kv_heads,
            .head_dim = spec.head_dim,
            .padded_dim = cuda_capabilities().stored_head_dim(spec.head_dim),
            .output_gate = spec.output_gate,
            .qk_norm = spec.qk_norm,
            .norm_eps = spec.norm_eps,
            .clip = spec.clip,
            .score_scale = spec.score_scale,
            .rope_scale = spec.rope_scale,
            .rope_pairs = static_cast<int>(spec.rope_frequencies.size()),
            .rope_frequencies = rope_frequencies_.data<float>(),
            .q_norm = q_norm_.data<float>(),
            .k_norm = k_norm_.data<float>()} {
  pages_ = context.zeroed(size_t{2} * view_.half_page_bytes() * spec.kv_heads *
                          context.limits().kv_pages);
  view_.pages = pages_.data();
  Carver size;
  carve_scratch(size);
  context.reserve_scratch(size.used());
}

void CudaAttention::carve_scratch(Carver& carver) {
  const size_t queries = size_t{1} * context_.limits().max_batched_tokens * view_.heads;
  const size_t averages = std::max<size_t>(queries, most_split_queries(context_.gpu()));
  view_.queries = carver.take<Bf16>(queries * view_.padded_dim);
  view_.averages = carver.take<Bf16>(averages * view_.padded_dim);
  view_.log_weights = carver.take<float>(averages);
}

void CudaAttention::apply(const StepView& step, const CudaBuffer& projected, CudaBuffer& out) {
  const Gpu& gpu = context_.gpu();
  Carver scratch = context_.scratch();
  carve_scratch(scratch);
  view_.splits = attention_splits(gpu, step, view_);
  out.set_cols(view_.heads * view_.head_dim);
  prepare_attention(gpu, step, view_, projected.bf16());
  attend(gpu, step, view_);
  finish_attention(gpu, step, view_, projected.bf16(), out.encoded());
}

CudaGatedDelta::CudaGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights)
    : context_(context),
      taps_(context.copy_of(padded_taps(weights.conv))),
      rates_(context.copy_of(exponentials(weights.a_log))),
      dt_bias_(context.copy_of(weights.dt_bias.read_floats())),
      norm_(context.copy_of(padded_floats(weights.norm, padded_cols(spec.value_dim)))),
      view_{.key_heads = spec.key_heads,
            .value_heads = spec.value_heads,
            .key_dim = spec.key_dim,
            .value_dim = spec.value_dim,
            .norm_eps = spec.norm_eps,
            .taps = taps_.data<float>(),
            .rates = rates_.data<float>(),
            .dt_bias = dt_bias_.data<float>(),
            .norm = norm_.data<float>()} {
  const size_t slots = context.limits().state_slots;
  conv_states_ = context.zeroed(slots * (kDeltaConvWidth - 1) * view_.channels() * sizeof(Bf16));
  states_ = context.zeroed(slots * spec.value_heads * view_.padded_value_dim() * kDeltaKeyDim *
                           sizeof(float));
  view_.conv_states = conv_states_.data<Bf16>();
  view_.states = states_.data<float>();
  Carver size;
  carve_scratch(size);
  context.reserve_scratch(size.used());
}

void CudaGatedDelta::carve_scratch(Carver& carver) {
  const size_t rows = context_.limits().max_batched_tokens;
  view_.queries_and_keys = carver.take<float>(rows * view_.key_heads * 2 * kDeltaKeyDim);
  view_.values = carver.take<float>(rows * view_.value_heads * view_.padded_value_dim());
  view_.gates = carver.take<float>(rows * view_.value_heads * 4);
}

void CudaGatedDelta::apply(const StepView& step, const CudaBuffer& projected, CudaBuffer& out) {
  const Gpu& gpu = context_.gpu();
  Carver scratch = context_.scratch();
  carve_scratch(scratch);
  out.set_cols(view_.output_width());
  prepare_delta(gpu, step, view_, projected.bf16());
  scan_delta(gpu, step, view_);
  finish_delta(gpu, step, view_, projected.bf16(), out.encoded());
}

}  // namespace sluice::cuda
