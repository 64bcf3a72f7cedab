#pragma once

#include <vector>

#include "backend/cpu/context.h"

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
  void norm_and_rotate(float* row, const RotaryPosition& position, float* scratch) const;
  void append(const float* row, std::span<const int32_t> pages, int position);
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
};

}  // namespace sluice::cpu
