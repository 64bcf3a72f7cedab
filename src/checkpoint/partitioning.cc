#include "checkpoint/partitioning.h"

#include <initializer_list>

namespace sluice {
namespace {

std::vector<int> indices_in(std::initializer_list<Range> ranges) {
  std::vector<int> indices;
  for (const Range& range : ranges) {
    for (int index = range.first; index < range.end(); ++index) indices.push_back(index);
  }
  return indices;
}

void keep_rows(Weight& weight, Range rows) {
  if (weight.present() && rows.size < weight.rows) weight = weight.gather_rows(indices_in({rows}));
}

void keep_heads(const Partition& partition, AttentionWeights& weights) {
  keep_rows(weights.q, partition.query_heads.times(partition.attention.query_stride()));
  keep_rows(weights.k, partition.kv_heads.times(partition.attention.head_dim));
  keep_rows(weights.v, partition.kv_heads.times(partition.attention.head_dim));
  keep_rows(weights.out, partition.hidden);
}

void keep_heads(const DeltaSpec& whole, const Partition& partition, DeltaWeights& weights) {
  keep_rows(weights.out, partition.hidden);
  if (!weights.out.present() || partition.delta == whole) return;
  const Range keys = partition.key_heads.times(whole.key_dim);
  const Range values = partition.delta_out;
  keep_rows(weights.q, keys);
  keep_rows(weights.k, keys);
  keep_rows(weights.v, values);
  keep_rows(weights.z, values);
  keep_rows(weights.b, partition.value_heads);
  keep_rows(weights.a, partition.value_heads);
  weights.conv =
      weights.conv.gather_rows(indices_in({keys,
                                           {whole.key_width() + keys.first, keys.size},
                                           {2 * whole.key_width() + values.first, values.size}}));
  for (Weight* per_head : {&weights.a_log, &weights.dt_bias})
    *per_head = per_head->gather_cols(indices_in({partition.value_heads}), 1);
}

void keep_outputs(Range width, Range hidden, FfnWeights& weights) {
  keep_rows(weights.gate, width);
  keep_rows(weights.up, width);
  keep_rows(weights.down, hidden);
}

void keep_layer(const ModelSpec& spec, const Partition& partition, LayerWeights& weights) {
  keep_heads(partition, weights.attention);
  keep_heads(spec.delta, partition, weights.delta);
  keep_outputs(partition.dense, partition.hidden, weights.dense);
  keep_outputs(partition.shared, partition.hidden, weights.moe.shared);
}

}  // namespace

void keep_partition(const ModelSpec& spec, const Partition& partition, ModelWeights& weights) {
  keep_rows(weights.embedding, partition.vocabulary);
  for (LayerWeights& layer : weights.layers) keep_layer(spec, partition, layer);
  keep_rows(weights.head, partition.vocabulary);
}

void keep_partition(const ModelSpec& spec, const Partition& partition, DraftWeights& weights) {
  keep_rows(weights.token_in, partition.hidden);
  if (spec.hyper.streams == 0) keep_rows(weights.hidden_in, partition.hidden);
  keep_layer(spec, partition, weights.layer);
}

}  // namespace sluice
