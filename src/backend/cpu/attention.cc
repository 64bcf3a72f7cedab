#include "backend/cpu/attention.h"

#include <algorithm>
#include <cstring>

namespace sluice::cpu {
namespace {

// Enough for a few rows at the greatest depth, or for many more at a usual one.
size_t partial_capacity(const AttentionSpec& spec, int max_model_len) {
  return size_t{4} * spec.heads * ceil_div(max_model_len, kSegmentTokens);
}

// Those at a sequence's start whose results nobody wants.
int skipped_rows(const Step& step, const StepSequence& sequence, bool only_outputs) {
  const auto output = std::ranges::lower_bound(step.output_rows, sequence.first_row);
  const int first_output = output == step.output_rows.end() ? step.rows() : *output;
  return only_outputs ? first_output - sequence.first_row : 0;
}

}  // namespace

size_t CpuAttention::staged_bytes(const Kernels& kernels, const AttentionSpec& spec,
                                  int max_model_len) {
  return sizeof(float) * partial_capacity(spec, max_model_len) *
         kernels.attention_partial_floats(spec.head_dim);
}

CpuAttention::CpuAttention(Context& context, const AttentionSpec& spec,
                           const AttentionWeights& weights, CacheStore& cache)
    : context_(context),
      spec_(spec),
      q_norm_(weights.q_norm.read_floats()),
      k_norm_(weights.k_norm.read_floats()),
      key_bytes_(sizeof(uint16_t) * kPageTokens * round_up(spec.head_dim, 2)),
      head_bytes_(key_bytes_ + sizeof(uint16_t) * kPageTokens *
                                   round_up(spec.head_dim, context.kernels.panel_width)),
      pages_(
          cache.add_pool(CacheKind::kPage, context.limits.kv_pages, head_bytes_ * spec.kv_heads)),
      max_partials_(partial_capacity(spec, context.limits.max_model_len)) {
  const Limits& limits = context.limits;
  context.reserve_scratch(context.kernels.attention_scratch_bytes(spec.head_dim));
  context.between_stages.reserve(staged_bytes(context.kernels, spec, limits.max_model_len));
  new_pages_.reserve(limits.max_sequences + limits.max_batched_tokens / kPageTokens);
  const size_t query_rows = static_cast<size_t>(limits.max_batched_tokens) * spec.heads;
  tiles_.reserve(static_cast<size_t>(limits.max_sequences) * spec.kv_heads +
                 query_rows / kMaxAttentionRows + context.pool.size());
  if (spec.indexer.heads == 0) return;
  indexer_ = std::make_unique<CpuIndexer>(context, spec, weights, cache);
  sparse_rows_.reserve(limits.max_batched_tokens);
  tiles_.reserve(tiles_.capacity() +
                 static_cast<size_t>(limits.max_batched_tokens) * spec.kv_heads);
}

void CpuAttention::apply(const Step& step, bool only_outputs, CpuBuffer& projected,
                         CpuBuffer& out) {
  out.cols = spec_.output_width();
  const bool stores = step.stored_keys == 0;
  if (stores) clear_new_pages(step);
  context_.for_each_row(step.rows(), [&](int row, int thread) {
    const Rope rope(spec_, step.rotary_positions[row], context_.scratch<float>(thread));
    norm_and_rotate(projected.row(row), rope);
    if (stores)
      append(projected.row(row), step.pages_of(step.sequence_of(row)), step.positions[row]);
    if (indexer_) indexer_->add_row(step, row, projected.row(row), rope);
  });
  if (indexer_) choose_blocks(step, only_outputs, projected);
  attend(step, only_outputs, projected, out);
}

void CpuAttention::choose_blocks(const Step& step, bool only_outputs, const CpuBuffer& projected) {
  sparse_rows_.clear();
  for (const StepSequence& sequence : step.sequences) {
    for (int row = skipped_rows(step, sequence, only_outputs); row < sequence.rows; ++row) {
      if (is_sparse(step, sequence.first_row + row))
        sparse_rows_.push_back(sequence.first_row + row);
    }
  }
  indexer_->choose(step, sparse_rows_, projected);
}

KvHead CpuAttention::kv_head(int head) const {
  return {.first_page = pages_ + head * head_bytes_,
          .page_stride = spec_.kv_heads * head_bytes_,
          .value_offset = key_bytes_,
          .head_dim = spec_.head_dim};
}

// Masked values are multiplied by zero, so a NaN that the page's last owner left would get through.
void CpuAttention::clear_new_pages(const Step& step) {
  new_pages_.clear();
  for (const StepSequence& sequence : step.sequences) {
    const int first = step.positions[sequence.first_row];
    for (int page = ceil_div(first, kPageTokens); page * kPageTokens < first + sequence.rows;
         ++page) {
      new_pages_.push_back(step.pages_of(sequence)[page]);
    }
  }
  const KvHead kv = kv_head(0);
  context_.pool.run(static_cast<int>(new_pages_.size()), [&](int task, int) {
    std::memset(kv.first_page + new_pages_[task] * kv.page_stride, 0, kv.page_stride);
  });
}

void CpuAttention::norm_and_rotate(float* row, const Rope& rope) const {
  const auto norm = [&](float* values, const std::vector<float>& weight) {
    context_.kernels.rms_norm(values, weight.data(), static_cast<int>(weight.size()),
                              spec_.norm_eps, values);
  };
  const auto for_each_head = [&](auto use) {
    for (int head = 0; head < spec_.heads; ++head) use(row + head * spec_.query_stride(), q_norm_);
    for (int head = 0; head < spec_.kv_heads; ++head)
      use(row + spec_.key_offset() + head * spec_.head_dim, k_norm_);
  };
  if (spec_.qk_norm == QkNorm::kPerHead) for_each_head(norm);
  if (spec_.qk_norm == QkNorm::kWholeProjection) {
    norm(row, q_norm_);
    norm(row + spec_.key_offset(), k_norm_);
  }
  if (const float clip = spec_.clip; clip > 0) {
    for (int i = 0; i < spec_.projected_width(); ++i) row[i] = std::clamp(row[i], -clip, clip);
  }
  for_each_head([&](float* head, const auto&) { rope.rotate(head); });
}

void CpuAttention::append(const float* row, std::span<const int32_t> pages, int position) {
  const int width = context_.kernels.panel_width;
  const int dim = spec_.head_dim;
  const int token = position % kPageTokens;
  for (int head = 0; head < spec_.kv_heads; ++head) {
    const KvHead kv = kv_head(head);
    std::byte* page = kv.first_page + pages[position / kPageTokens] * kv.page_stride;

    // Keys are [token panels, pairs of dimensions, tokens, 2].
    const float* key = row + spec_.key_offset() + head * dim;
    uint16_t* keys = reinterpret_cast<uint16_t*>(page) + token / width * width * round_up(dim, 2) +
                     token % width * 2;
    for (int i = 0; i < dim; ++i) keys[i / 2 * 2 * width + i % 2] = float_to_bf16(key[i]);

    // Values are [dimension panels, pairs of tokens, dimensions, 2].
    const float* value = row + spec_.value_offset() + head * dim;
    uint16_t* values =
        reinterpret_cast<uint16_t*>(page + kv.value_offset) + token / 2 * 2 * width + token % 2;
    for (int first = 0; first < dim; first += width, values += width * kPageTokens) {
      for (int i = 0; i < std::min(width, dim - first); ++i)
        values[2 * i] = float_to_bf16(value[first + i]);
    }
  }
}

size_t CpuAttention::cut_into_tiles(const Step& step, bool only_outputs, size_t tallest) {
  const auto height = static_cast<int>(std::min<size_t>(tallest, kMaxAttentionRows));
  const int group = spec_.heads / spec_.kv_heads;
  size_t partials = 0;
  tiles_.clear();
  for (const StepSequence& sequence : step.sequences) {
    const size_t max_segments =
        step.last_key(sequence.first_row + sequence.rows - 1) / kSegmentTokens + 1;
    const int skipped = skipped_rows(step, sequence, only_outputs);
    const int dense =
        std::clamp(spec_.indexer.first_sparse_position() - step.positions[sequence.first_row], 0,
                   sequence.rows);
    for (int head = 0; head < spec_.kv_heads; ++head) {
      for (int first = skipped * group, rows = 0; first < sequence.rows * group; first += rows) {
        // After the dense tokens, each sees keys of its own.
        rows = std::min(height, std::max(dense, first / group + 1) * group - first);
        const int last_position = last_key(step, sequence.first_row + (first + rows - 1) / group);
        tiles_.push_back(
            {&sequence, head, first, rows, last_position / kSegmentTokens + 1, partials});
        partials += rows * max_segments;
      }
    }
  }
  return partials;
}

// Tall tiles share the most keys. If they are too few to go round, threads split their keys, and
// only then their rows.
void CpuAttention::attend(const Step& step, bool only_outputs, const CpuBuffer& projected,
                          CpuBuffer& out) {
  const Kernels& kernels = context_.kernels;
  ThreadPool& pool = context_.pool;
  const size_t threads = pool.size();
  const size_t partials = cut_into_tiles(step, only_outputs, kMaxAttentionRows);
  size_t rows = 0;
  for (const Tile& tile : tiles_) rows += tile.rows;
  if (rows == 0) return;
  const bool too_few = tiles_.size() < 2 * threads - 1;
  const bool splits_keys = too_few && partials > rows && partials <= max_partials_;
  if (too_few) cut_into_tiles(step, only_outputs, ceil_div(splits_keys ? partials : rows, threads));
  const auto tiles = static_cast<int>(tiles_.size());

  if (splits_keys) {
    const int parts = ceil_div(context_.balanced_tasks(), tiles);
    pool.run(tiles * parts, [&](int task, int thread) {
      const Tile& tile = tiles_[task / parts];
      const Range segments = Range::part_of(tile.segments, parts, task % parts);
      if (segments.size == 0) return;
      with_tile(step, tile, projected, out, thread, [&](const AttentionTile& ready) {
        kernels.attend_segments(ready, segments.first, segments.end());
      });
    });
  }
  // From the back, since a sequence's last tiles are its longest.
  pool.run(tiles, [&](int task, int thread) {
    with_tile(step, tiles_[tiles - 1 - task], projected, out, thread,
              [&](const AttentionTile& ready) {
                splits_keys ? kernels.merge_segments(ready) : kernels.attend(ready);
              });
  });
}

void CpuAttention::with_tile(const Step& step, const Tile& tile, const CpuBuffer& projected,
                             CpuBuffer& out, int thread,
                             FunctionRef<void(const AttentionTile&)> use) const {
  const int group = spec_.heads / spec_.kv_heads;
  const float* queries[kMaxAttentionRows];
  float* outputs[kMaxAttentionRows];
  int32_t positions[kMaxAttentionRows];
  for (int i = 0; i < tile.rows; ++i) {
    const int row = tile.sequence->first_row + (tile.first + i) / group;
    const int head = tile.kv_head * group + (tile.first + i) % group;
    queries[i] = projected.row(row) + head * spec_.query_stride();
    outputs[i] = out.row(row) + head * spec_.head_dim;
    positions[i] = last_key(step, row);
  }
  const int first_row = tile.sequence->first_row + tile.first / group;
  const size_t partial_floats = context_.kernels.attention_partial_floats(spec_.head_dim);
  use({.kv = kv_head(tile.kv_head),
       .pages = step.pages_of(*tile.sequence).data(),
       .rows = tile.rows,
       .queries = queries,
       .positions = positions,
       .outputs = outputs,
       .score_scale = spec_.score_scale,
       .gated = spec_.output_gate,
       .scratch = context_.scratch(thread),
       .partials = context_.between_stages.data<float>() +
                   std::min(tile.first_partial, max_partials_) * partial_floats,
       .blocks = is_sparse(step, first_row) ? indexer_->blocks_of(first_row) : nullptr,
       .block_tokens = spec_.indexer.compress_ratio});
}

}  // namespace sluice::cpu
