#include "backend/cuda/mixers.h"

#include <algorithm>
#include <cmath>

namespace sluice::cuda {
namespace {

std::vector<float> padded_heads(const Weight& norm, size_t head_dim) {
  const std::vector<float> stored = norm.read_floats();
  const size_t padded_dim = device_profile().stored_head_dim(static_cast<int>(head_dim));
  std::vector<float> padded(stored.size() / head_dim * padded_dim);
  for (size_t i = 0; i < stored.size(); ++i)
    padded[i / head_dim * padded_dim + i % head_dim] = stored[i];
  return padded;
}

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
                             const AttentionWeights& weights, CacheStore& cache)
    : context_(context),
      rope_frequencies_(context.copy_of(spec.rope_frequencies)),
      rope_axes_(context.copy_of(spec.rope_axes)),
      q_norm_(context.copy_of(padded_heads(weights.q_norm, spec.head_dim))),
      k_norm_(context.copy_of(padded_heads(weights.k_norm, spec.head_dim))),
      view_{.heads = spec.heads,
            .kv_heads = spec.kv_heads,
            .head_dim = spec.head_dim,
            .padded_dim = device_profile().stored_head_dim(spec.head_dim),
            .output_gate = spec.output_gate,
            .qk_norm = spec.qk_norm,
            .norm_eps = spec.norm_eps,
            .clip = spec.clip,
            .score_scale = spec.score_scale,
            .rope_scale = spec.rope_scale,
            .rope_pairs = static_cast<int>(spec.rope_frequencies.size()),
            .rope_frequencies = rope_frequencies_.data<float>(),
            .rope_axes = spec.rope_axes.empty() ? nullptr : rope_axes_.data<int>(),
            .q_norm = q_norm_.data<float>(),
            .k_norm = k_norm_.data<float>()} {
  const size_t page_bytes = size_t{2} * view_.half_page_bytes() * spec.kv_heads;
  view_.pages = reinterpret_cast<char*>(
      cache.add_pool(CacheKind::kPage, context.limits().kv_pages, page_bytes));
  BumpAllocator size;
  lay_out_scratch(size);
  context.reserve_scratch(size.used());
}

void CudaAttention::lay_out_scratch(BumpAllocator& allocator) {
  const int rows = context_.limits().max_batched_tokens;
  const size_t queries = size_t{1} * rows * view_.heads;
  const size_t averages = size_t{1} * max_split_rows(context_.gpu(), rows, rows) * view_.heads;
  view_.queries = allocator.take<Bf16>(queries * view_.padded_dim);
  view_.averages = allocator.take<Bf16>(averages * view_.padded_dim);
  view_.log_weights = allocator.take<float>(averages);
}

void CudaAttention::apply(const StepView& step, bool only_stores, const CudaBuffer& projected,
                          CudaBuffer& out) {
  const Gpu& gpu = context_.gpu();
  BumpAllocator scratch = context_.scratch();
  lay_out_scratch(scratch);
  out.set_cols(view_.heads * view_.head_dim);
  prepare_attention(gpu, step, view_, projected.bf16());
  if (only_stores) return;
  attend(gpu, step, view_);
  finish_attention(gpu, step, view_, projected.bf16(), out.encoded());
}

CudaGatedDelta::CudaGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                               CacheStore& cache)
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
  const auto add_pool = [&]<typename T>(T*& pool, size_t values) {
    pool = reinterpret_cast<T*>(
        cache.add_pool(CacheKind::kStateSlot, context.limits().state_slots, values * sizeof(T)));
  };
  add_pool(view_.conv_states, (kDeltaConvWidth - 1) * view_.channels());
  add_pool(view_.states, spec.value_heads * view_.padded_value_dim() * kDeltaKeyDim);
  BumpAllocator size;
  lay_out_scratch(size);
  context.reserve_scratch(size.used());
}

void CudaGatedDelta::lay_out_scratch(BumpAllocator& allocator) {
  const size_t rows = context_.limits().max_batched_tokens;
  view_.queries_and_keys = allocator.take<float>(rows * view_.key_heads * 2 * kDeltaKeyDim);
  view_.values = allocator.take<float>(rows * view_.value_heads * view_.padded_value_dim());
  view_.gates = allocator.take<float>(rows * view_.value_heads * 4);
  const size_t chunks = max_chunks(context_.limits().max_batched_tokens);
  view_.key_tiles = allocator.take<KeyTiles>(chunks * view_.key_heads);
  view_.mixing = allocator.take<ChunkMixing>(chunks * view_.value_heads);
  view_.value_tiles = allocator.take<Tile>(chunks * view_.value_tiles_per_chunk());
}

void CudaGatedDelta::apply(const StepView& step, const CudaBuffer& projected, CudaBuffer& out) {
  const Gpu& gpu = context_.gpu();
  BumpAllocator scratch = context_.scratch();
  lay_out_scratch(scratch);
  out.set_cols(view_.output_width());
  if (step.chunked_sequences < step.sequences) {
    convolve_tokens(gpu, step, view_, projected.bf16());
    scan_tokens(gpu, step, view_);
  }
  if (step.chunked_sequences > 0) {
    convolve_chunks(gpu, step, view_, projected.bf16());
    mix_chunks(gpu, step, view_, projected.bf16());
    scan_chunks(gpu, step, view_);
  }
  finish_delta(gpu, step, view_, projected.bf16(), out.encoded());
}

}  // namespace sluice::cuda
