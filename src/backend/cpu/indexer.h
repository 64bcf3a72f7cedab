#pragma once

#include <vector>

#include "backend/cpu/context.h"
#include "backend/cpu/rope.h"

namespace sluice::cpu {

// Chooses the blocks of keys that each row of a sparse attention layer sees. Its pages keep every
// token's key beside the blocks' pooled ones, so a sequence can go on from any position.
class CpuIndexer {
 public:
  CpuIndexer(Context& context, const AttentionSpec& spec, const AttentionWeights& weights,
             CacheStore& cache);

  static size_t page_bytes(const IndexerSpec& spec);
  static size_t workspace_bytes(const IndexerSpec& spec, int max_model_len, int max_rows,
                                int threads);

  // Makes a projected row's queries ready, and stores its key. Any thread may call it.
  void add_row(const Step& step, int row, float* projected, const Rope& rope) const;
  // Then pools the blocks that the step has completed, and chooses for `rows`.
  void choose(const Step& step, std::span<const int> rows, const CpuBuffer& projected) const;
  // Ascending, and followed by the row's own unfinished block. They last until the next layer's.
  int32_t* blocks_of(int row) const;

 private:
  // A token's key and the rotary position of its block, as they lie in its page.
  uint16_t* token_key(int32_t page, int position) const;
  RotaryPosition& block_position(int32_t page, int position) const;
  void pool_block(int32_t page, int last_position, float* scratch) const;
  void choose_together(const Step& step, std::span<const int> rows,
                       const CpuBuffer& projected) const;

  Context& context_;
  AttentionSpec attention_;
  IndexerSpec spec_;
  std::vector<float> q_norm_;
  std::vector<float> k_norm_;
  std::byte* block_pages_;  // apart from the others, since scoring reads them all
  std::byte* token_pages_;
};

}  // namespace sluice::cpu
