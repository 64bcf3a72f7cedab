#pragma once

#include <cstddef>

#include "backend/ascend/kernels/core.h"

namespace sluice::ascend::kernels {

enum Gate : int { kBeta, kLogDecay, kDecay };

// Where a launch's matrices lie. `head` is always a value head.
class DeltaViews {
 public:
  AICORE explicit DeltaViews(const DeltaLaunch& launch) : launch_(launch) {}

  AICORE int key_head(int head) const { return head / (launch_.value_heads / launch_.key_heads); }
  AICORE Matrix<float> mixed() const { return {launch_.mixed, launch_.channels}; }
  AICORE Matrix<float> queries(int row, int head) const {
    return mixed().at(row, key_head(head) * launch_.key_dim);
  }
  AICORE Matrix<float> keys(int row, int head) const {
    return queries(row, head).at(0, launch_.key_heads * launch_.key_dim);
  }
  AICORE Matrix<float> values(int row, int head) const {
    return mixed().at(row, 2 * launch_.key_heads * launch_.key_dim + head * launch_.value_dim);
  }
  AICORE Matrix<float> results(int row, int head) const {
    const Matrix<float> all = {launch_.results, launch_.value_heads * launch_.value_dim};
    return all.at(row, head * launch_.value_dim);
  }
  // [heads, rows]
  AICORE Matrix<float> gates(Gate gate, int head, int row) const {
    return Matrix<float>{launch_.gates, launch_.rows}.at(gate * launch_.value_heads + head, row);
  }
  // [value_dim, key_dim]
  AICORE Matrix<float> state(int slot, int head) const {
    const Matrix<float> all = {launch_.states, launch_.key_dim};
    return all.at((int64_t{slot} * launch_.value_heads + head) * launch_.value_dim);
  }
  // Of queries with keys, and below those, of keys with keys.
  AICORE Matrix<float> dots(int chunk, int head) const {
    const Matrix<float> all = {launch_.dots, kChunkTokens};
    return all.at((int64_t{chunk} * launch_.key_heads + key_head(head)) * 2 * kChunkTokens);
  }
  // The member of ChunkMatrices at `offset`.
  AICORE Matrix<float> of_chunk(int chunk, int head, uint64_t offset) const {
    const uint64_t index = static_cast<uint64_t>(chunk) * launch_.value_heads + head;
    return {launch_.matrices + index * sizeof(ChunkMatrices) + offset,
            offset == offsetof(ChunkMatrices, queries) ? kMaxDeltaDim : kChunkTokens};
  }

 private:
  const DeltaLaunch& launch_;
};

}  // namespace sluice::ascend::kernels
