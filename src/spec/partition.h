#pragma once

// Tensor parallelism: how the ranks of a group divide a model. Matrices are cut only between
// outputs, so no sum is divided and the bits are those of one rank.

#include <vector>

#include "spec/model_spec.h"

namespace sluice {

struct Range {
  // Part `index` of `parts` near-equal parts of 0 to `total`.
  static Range part_of(int total, int parts, int index);

  int end() const { return first + size; }
  bool contains(int index) const { return index >= first && index < end(); }
  Range times(int width) const { return {first * width, size * width}; }
  bool operator==(const Range&) const = default;

  int first = 0;
  int size = 0;
};

// What one rank of a group holds.
struct Partition {
  // The mixers, as if they had only this rank's heads. It may have none.
  AttentionSpec attention;
  DeltaSpec delta;
  // Ranks that divide the query heads of one KV head each hold that head, and so for DeltaNet.
  Range query_heads, kv_heads;
  Range value_heads, key_heads;

  // Its columns of each activation.
  Range attention_out, delta_out;
  Range dense, shared;  // between a feed-forward's matrices
  Range hidden;
  Range vocabulary;  // which are also its rows of the embedding
};

// The most ranks that leave each some columns of every matrix.
int max_tp_size(const ModelSpec& spec);

// One for each rank of a group.
std::vector<Partition> partition_model(const ModelSpec& spec, int tp_size);

}  // namespace sluice
