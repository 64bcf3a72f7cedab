#include "backend/cpu/indexer.h"

#include <algorithm>

namespace sluice::cpu {
namespace {

int page_blocks(const IndexerSpec& spec) { return kPageTokens / spec.compress_ratio; }

size_t block_page_bytes(const IndexerSpec& spec) {
  return sizeof(uint16_t) * round_up(page_blocks(spec), kIndexerGroupBlocks) *
         round_up(spec.head_dim, 2);
}

size_t token_page_bytes(const IndexerSpec& spec) {
  return sizeof(uint16_t) * kPageTokens * spec.head_dim +
         sizeof(RotaryPosition) * page_blocks(spec);
}

size_t chosen_bytes(const IndexerSpec& spec, int max_rows) {
  return sizeof(int32_t) * max_rows * (spec.chosen_blocks() + 1);
}

size_t scores_per_row(const IndexerSpec& spec, int max_model_len) {
  return ceil_div<size_t>(max_model_len, kPageTokens) * page_blocks(spec);
}

int rows_together(int threads) { return 2 * threads; }

}  // namespace

size_t CpuIndexer::page_bytes(const IndexerSpec& spec) {
  return block_page_bytes(spec) + token_page_bytes(spec);
}

size_t CpuIndexer::workspace_bytes(const IndexerSpec& spec, int max_model_len, int max_rows,
                                   int threads) {
  return chosen_bytes(spec, max_rows) +
         sizeof(float) * rows_together(threads) * scores_per_row(spec, max_model_len);
}

CpuIndexer::CpuIndexer(Context& context, const AttentionSpec& spec, const AttentionWeights& weights,
                       CacheStore& cache)
    : context_(context),
      attention_(spec),
      spec_(spec.indexer),
      q_norm_(weights.index_q_norm.read_floats()),
      k_norm_(weights.index_k_norm.read_floats()),
      block_pages_(
          cache.add_pool(CacheKind::kPage, context.limits.kv_pages, block_page_bytes(spec_))),
      token_pages_(
          cache.add_pool(CacheKind::kPage, context.limits.kv_pages, token_page_bytes(spec_))) {
  const Limits& limits = context.limits;
  context.reserve_scratch(2 * sizeof(float) * spec_.head_dim);
  context.indexer_workspace.reserve(
      workspace_bytes(spec_, limits.max_model_len, limits.max_batched_tokens, context.pool.size()));
}

uint16_t* CpuIndexer::token_key(int32_t page, int position) const {
  return reinterpret_cast<uint16_t*>(token_pages_ + page * token_page_bytes(spec_)) +
         position % kPageTokens * spec_.head_dim;
}

RotaryPosition& CpuIndexer::block_position(int32_t page, int position) const {
  auto* all = reinterpret_cast<RotaryPosition*>(token_key(page, 0) + kPageTokens * spec_.head_dim);
  return all[position % kPageTokens / spec_.compress_ratio];
}

int32_t* CpuIndexer::blocks_of(int row) const {
  return reinterpret_cast<int32_t*>(context_.indexer_workspace.data() + chosen_bytes(spec_, row));
}

void CpuIndexer::add_row(const Step& step, int row, float* projected, const Rope& rope) const {
  float* head = projected + attention_.indexer_offset();
  for (int index = 0; index < spec_.heads; ++index, head += spec_.head_dim) {
    context_.kernels.rms_norm(head, q_norm_.data(), spec_.head_dim, attention_.norm_eps, head);
    rope.rotate(head);
  }
  const int position = step.positions[row];
  const int32_t page = step.pages_of(step.sequence_of(row))[position / kPageTokens];
  std::transform(head, head + spec_.head_dim, token_key(page, position), float_to_bf16);
  if (position % spec_.compress_ratio == 0)
    block_position(page, position) = step.rotary_positions[row];
}

void CpuIndexer::pool_block(int32_t page, int last_position, float* scratch) const {
  const int dim = spec_.head_dim;
  const int ratio = spec_.compress_ratio;
  float* const mean = scratch;
  std::fill_n(mean, dim, 0);
  for (int position = last_position + 1 - ratio; position <= last_position; ++position) {
    const uint16_t* key = token_key(page, position);
    for (int i = 0; i < dim; ++i) mean[i] += bf16_to_float(key[i]) / static_cast<float>(ratio);
  }
  context_.kernels.rms_norm(mean, k_norm_.data(), dim, attention_.norm_eps, mean);
  Rope(attention_, block_position(page, last_position), scratch + dim).rotate(mean);

  constexpr int kGroup = kIndexerGroupBlocks;
  const int block = last_position % kPageTokens / ratio;
  uint16_t* out = reinterpret_cast<uint16_t*>(block_pages_ + page * block_page_bytes(spec_)) +
                  block / kGroup * kGroup * round_up(dim, 2) + block % kGroup * 2;
  for (int i = 0; i < round_up(dim, 2); ++i)
    out[i / 2 * 2 * kGroup + i % 2] = i < dim ? float_to_bf16(mean[i]) : 0;
}

void CpuIndexer::choose(const Step& step, std::span<const int> rows,
                        const CpuBuffer& projected) const {
  context_.for_each_row(step.rows(), [&](int row, int thread) {
    const int position = step.positions[row];
    if ((position + 1) % spec_.compress_ratio != 0) return;
    pool_block(step.pages_of(step.sequence_of(row))[position / kPageTokens], position,
               context_.scratch<float>(thread));
  });
  const size_t together = rows_together(context_.pool.size());
  for (size_t first = 0; first < rows.size(); first += together)
    choose_together(step, rows.subspan(first, std::min(together, rows.size() - first)), projected);
}

// Neighbouring tasks score the same pages for different rows.
void CpuIndexer::choose_together(const Step& step, std::span<const int> rows,
                                 const CpuBuffer& projected) const {
  const Limits& limits = context_.limits;
  const auto scores_of = [&](int index) {
    return reinterpret_cast<float*>(blocks_of(limits.max_batched_tokens)) +
           index * scores_per_row(spec_, limits.max_model_len);
  };
  const auto whole_blocks = [&](int row) {
    return (step.positions[row] + 1) / spec_.compress_ratio;
  };
  const auto count = static_cast<int>(rows.size());
  const int parts = context_.balanced_tasks();
  context_.pool.run(parts * count, [&](int task, int) {
    const int row = rows[task % count];
    const Range pages =
        Range::part_of(ceil_div(whole_blocks(row), page_blocks(spec_)), parts, task / count);
    context_.kernels.score_blocks(
        {.spec = &spec_,
         .first_page = block_pages_,
         .page_stride = block_page_bytes(spec_),
         .pages = step.pages_of(step.sequence_of(row)).data() + pages.first,
         .page_count = pages.size,
         .queries = projected.row(row) + attention_.indexer_offset(),
         .scores = scores_of(task % count) + pages.first * page_blocks(spec_)});
  });
  context_.pool.run(count, [&](int index, int) {
    const int blocks = whole_blocks(rows[index]);
    int32_t* chosen = blocks_of(rows[index]);
    context_.kernels.choose_blocks(scores_of(index), blocks, spec_.chosen_blocks(), chosen);
    chosen[spec_.chosen_blocks()] = blocks;
  });
}

}  // namespace sluice::cpu
