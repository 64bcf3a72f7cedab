#include "model/ngram_embedding.h"

#include <algorithm>
#include <array>

namespace sluice {

NgramEmbedding::NgramEmbedding(const PleSpec& spec, const PleWeights& weights, bool in_memory,
                               int max_rows)
    : spec_(spec), hash_(weights.hash), shards_(weights.table), codes_(spec.head_dim()) {
  for (Weight& shard : shards_) {
    scales_.resize(std::max<size_t>(scales_.size(), shard.stored_scaling.per_row(shard.cols)));
    if (in_memory) shard = shard.in_memory();
  }
  table_rows_.reserve(static_cast<size_t>(max_rows) * spec.heads());
  embeddings_.reserve(static_cast<size_t>(max_rows) * spec.embed_dim);
}

void NgramEmbedding::prefetch(const Step& step) {
  table_rows_.resize(step.tokens.size() * spec_.heads());
  for (const StepSequence& sequence : step.sequences) {
    std::array<Token, kMaxNgramSize> window;  // the latest first
    window.fill(spec_.eos_token);
    const auto push = [&](Token token) {
      if (window.front() == spec_.eos_token) window.fill(spec_.eos_token);
      std::shift_right(window.begin(), window.end(), 1);
      window.front() = token;
    };
    std::ranges::for_each(sequence.previous_tokens.of(step.previous_tokens), push);
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      push(step.tokens[row]);
      hash_.find_rows(std::span(window).first(spec_.ngram_size),
                      std::span(table_rows_).subspan(row * spec_.heads(), spec_.heads()));
    }
  }
  const int per_shard = shards_.front().rows;
  for (const int32_t row : table_rows_)
    shards_[row / per_shard].source->prefetch(row % per_shard, 1);
}

void NgramEmbedding::write(Buffer& out) {
  const int per_shard = shards_.front().rows;
  const int dim = spec_.head_dim();
  embeddings_.resize(table_rows_.size() * dim);
  for (float* place = embeddings_.data(); const int32_t row : table_rows_) {
    const Weight& shard = shards_[row / per_shard];
    shard.source->read(row % per_shard, 1, codes_.data(), scales_.data());
    to_floats(shard.stored, codes_.data(), dim, place);
    if (is_quantized(shard.stored))
      apply_scales(shard.stored, shard.stored_scaling, scales_.data(), dim, place);
    place += dim;
  }
  out.write(spec_.embed_dim, embeddings_);
}

}  // namespace sluice
