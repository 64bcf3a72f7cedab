#include "spec/partition.h"

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>

namespace sluice {
namespace {

// Where that costs little balance, cuts fall between the kernels' tiles.
Range columns_of(int total, int ranks, int rank) {
  constexpr int kTile = 64;
  const bool has_many_tiles = total % kTile == 0 && total / kTile >= 16 * ranks;
  return has_many_tiles ? Range::part_of(total / kTile, ranks, rank).times(kTile)
                        : Range::part_of(total, ranks, rank);
}

// A rank has whole groups of heads or a part of one, so its heads always divide evenly among its
// groups. Returns the heads and the groups.
std::pair<Range, Range> heads_of(int heads, int groups, int ranks, int rank) {
  if (groups == 0) return {};
  const int per_group = heads / groups;
  if (ranks <= groups) {
    const Range own = Range::part_of(groups, ranks, rank);
    return {own.times(per_group), own};
  }
  int group = 0;
  while (!Range::part_of(ranks, groups, group).contains(rank)) ++group;
  const Range sharers = Range::part_of(ranks, groups, group);
  const Range own = Range::part_of(per_group, sharers.size, rank - sharers.first);
  return {{group * per_group + own.first, own.size}, {group, std::min(own.size, 1)}};
}

}  // namespace

Range Range::part_of(int total, int parts, int index) {
  const auto first = static_cast<int>(int64_t{total} * index / parts);
  return {first, static_cast<int>(int64_t{total} * (index + 1) / parts) - first};
}

int max_tp_size(const ModelSpec& spec) {
  int narrowest = std::min(spec.hidden_size, spec.vocab_size);
  for (const int width : {spec.dense_width, spec.moe.shared_width}) {
    if (width > 0) narrowest = std::min(narrowest, width);
  }
  return narrowest;
}

std::vector<Partition> partition_model(const ModelSpec& spec, int tp_size) {
  const AttentionSpec& attention = spec.attention;
  const DeltaSpec& delta = spec.delta;
  // A norm over all heads is a sum, so then every rank has them all.
  const int attending = attention.qk_norm == QkNorm::kWholeProjection ? 1 : tp_size;
  std::vector<Partition> partitions(tp_size);
  for (int rank = 0; rank < tp_size; ++rank) {
    Partition& partition = partitions[rank];
    std::tie(partition.query_heads, partition.kv_heads) =
        heads_of(attention.heads, attention.kv_heads, attending, rank % attending);
    partition.attention = attention;
    partition.attention.heads = partition.query_heads.size;
    partition.attention.kv_heads = partition.kv_heads.size;
    partition.attention_out = partition.query_heads.times(attention.head_dim);

    std::tie(partition.value_heads, partition.key_heads) =
        heads_of(delta.value_heads, delta.key_heads, tp_size, rank);
    partition.delta = delta;
    partition.delta.value_heads = partition.value_heads.size;
    partition.delta.key_heads = partition.key_heads.size;
    partition.delta_out = partition.value_heads.times(delta.value_dim);

    partition.dense = columns_of(spec.dense_width, tp_size, rank);
    partition.shared = columns_of(spec.moe.shared_width, tp_size, rank);
    partition.hidden = columns_of(spec.hidden_size, tp_size, rank);
    partition.vocabulary = columns_of(spec.vocab_size, tp_size, rank);
  }
  return partitions;
}

}  // namespace sluice
