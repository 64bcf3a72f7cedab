#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/indexer.h"

namespace sluice::cpu {

class CpuAttention : public Attention {
 public:
  CpuAttention(Context& context, const AttentionSpec& spec, const AttentionWeights& weights,
               CacheStore& cache);

  // What it needs of `Context::between_stages`.
  static size_t staged_bytes(const Kernels& kernels, const AttentionSpec& spec, int max_model_len);

  void apply(const Step& step, bool only_outputs, CpuBuffer& projected, CpuBuffer& out);

 private:
  // Query rows of one sequence and KV head, numbered token * heads per KV head + head.
  struct Tile {
    const StepSequence* sequence;
    int kv_head;
    int first;
    int rows;
    int segments;  // of the keys that they see
    size_t first_partial;
  };

  KvHead kv_head(int head) const;
  void clear_new_pages(const Step& step);
  void norm_and_rotate(float* row, const Rope& rope) const;
  void append(const float* row, std::span<const int32_t> pages, int position);
  bool is_sparse(const Step& step, int row) const {
    return step.positions[row] >= spec_.indexer.first_sparse_position();
  }
  // Counted among those that the row sees.
  int last_key(const Step& step, int row) const {
    return spec_.indexer.attended_keys(step.last_key(row)) - 1;
  }
  void choose_blocks(const Step& step, bool only_outputs, const CpuBuffer& projected);
  // Returns how many partial results the tiles would have if their keys were split.
  size_t cut_into_tiles(const Step& step, bool only_outputs, size_t tallest);
  void attend(const Step& step, bool only_outputs, const CpuBuffer& projected, CpuBuffer& out);
  void with_tile(const Step& step, const Tile& tile, const CpuBuffer& projected, CpuBuffer& out,
                 int thread, FunctionRef<void(const AttentionTile&)> use) const;

  Context& context_;
  AttentionSpec spec_;
  std::vector<float> q_norm_;
  std::vector<float> k_norm_;
  size_t key_bytes_;   // of one head in one page
  size_t head_bytes_;  // its keys and values
  std::byte* pages_;   // [pages, kv_heads, head_bytes_]
  size_t max_partials_;
  std::vector<int32_t> new_pages_;
  std::vector<Tile> tiles_;
  std::unique_ptr<CpuIndexer> indexer_;
  std::vector<int> sparse_rows_;
};

}  // namespace sluice::cpu
