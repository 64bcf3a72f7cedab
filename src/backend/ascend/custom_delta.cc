#include "backend/ascend/custom_delta.h"

#include <algorithm>
#include <cmath>

#include "backend/ascend/features.h"
#include "backend/ascend/packing.h"

namespace sluice::ascend {
namespace {

using kernels::kChunkTokens;

// A sequence is chunked if it has this many rows for each state that it saves.
constexpr int kMinRowsPerWrite = kChunkTokens / 2;

struct CustomTables : Handle {
  Tensor sequences, writes, chunks;
};

template <typename Entry>
Tensor table_of(Context& context, const std::vector<Entry>& entries) {
  return context.table(Type::kInt32, {std::ssize(entries), sizeof(Entry) / 4}, entries.data());
}

}  // namespace

bool CustomGatedDelta::takes(const Context& context, const DeltaSpec& spec) {
  return context.has(feature::kDeltaKernels) && spec.conv_width == kernels::kConvWidth &&
         std::max({spec.key_dim, spec.value_dim, spec.value_heads}) <= kernels::kMaxDeltaDim;
}

CustomGatedDelta::CustomGatedDelta(Context& context, const DeltaSpec& spec,
                                   const DeltaWeights& weights, CacheStore& cache)
    : AscendGatedDelta(context, spec, weights, cache) {
  std::vector<float> patterns(size_t{2} * kChunkTokens * kChunkTokens);
  for (int row = 0; row < kChunkTokens; ++row) {
    patterns[row * kChunkTokens + row] = 1;
    std::fill_n(&patterns[(kChunkTokens + row) * kChunkTokens], row + 1, 1.0F);
  }
  patterns_ = float_constant(context, Type::kF32, {2, kChunkTokens, kChunkTokens}, patterns);
}

Owned<Handle> CustomGatedDelta::make_tables(const Step& step) const {
  std::vector<kernels::DeltaSequence> sequences;
  std::vector<kernels::DeltaWrite> writes;
  std::vector<kernels::DeltaChunk> chunks;
  for (const StepSequence& sequence : step.sequences) {
    const std::span<const StateWrite> own_writes = step.state_writes_of(sequence);
    const auto write_count = static_cast<int32_t>(own_writes.size());
    const auto first_chunk = static_cast<int32_t>(chunks.size());
    int row = sequence.first_row;
    for (const StateWrite& write : own_writes) {
      const int end = sequence.first_row + write.position - step.positions[sequence.first_row] + 1;
      writes.push_back({end - 1, write.slot});
      // On the way to a write, the state waits in that write's slot.
      for (; sequence.rows >= kMinRowsPerWrite * write_count && row < end;
           row += chunks.back().rows)
        chunks.push_back({row, std::min(kChunkTokens, end - row), write.slot});
    }
    sequences.push_back(
        {.first_row = sequence.first_row,
         .rows = sequence.rows,
         .read_slot = sequence.has_initial_state ? sequence.read_slot : spare_slot(context_),
         .first_write = static_cast<int32_t>(writes.size()) - write_count,
         .writes = write_count,
         .first_chunk = first_chunk,
         .chunks = static_cast<int32_t>(chunks.size()) - first_chunk});
  }
  auto tables = std::make_unique<CustomTables>();
  tables->sequences = table_of(context_, sequences);
  tables->writes = table_of(context_, writes);
  tables->chunks = table_of(context_, chunks);
  return tables;
}

void CustomGatedDelta::apply(const Handle& handle, const Tensor& projected, const Tensor& out) {
  const auto& tables = static_cast<const CustomTables&>(handle);
  const int64_t rows = projected.dims[0];
  const int64_t chunks = tables.chunks.dims[0];
  const auto floats = [&](const Dims& dims) {
    return context_.scratch(Type::kF32, dims).address();
  };
  kernels::DeltaLaunch launch = {
      .stage = kernels::kConvolve,
      .rows = static_cast<int32_t>(rows),
      .sequences = static_cast<int32_t>(tables.sequences.dims[0]),
      .chunks = static_cast<int32_t>(chunks),
      .key_heads = spec_.key_heads,
      .value_heads = spec_.value_heads,
      .key_dim = spec_.key_dim,
      .value_dim = spec_.value_dim,
      .channels = spec_.conv_channels(),
      .projected_cols = spec_.projected_width(),
      .query_scale = 1 / std::sqrt(static_cast<float>(spec_.key_dim)),
      .norm_eps = spec_.norm_eps,
      .sequence_table = tables.sequences.address(),
      .write_table = tables.writes.address(),
      .chunk_table = tables.chunks.address(),
      .projected = projected.address(),
      .taps = taps_.address(),
      .dt_bias = dt_bias_.address(),
      .decay_rate = decay_rate_.address(),
      .norm = norm_.address(),
      .patterns = patterns_.address(),
      .histories = histories_.address(),
      .states = states_.address(),
      .out = out.address(),
      .mixed = floats({rows, spec_.conv_channels()}),
      .gates = floats({3, spec_.value_heads, rows}),
      .dots = floats({chunks, spec_.key_heads, 2, kChunkTokens, kChunkTokens}),
      .matrices = floats({chunks, spec_.value_heads, sizeof(kernels::ChunkMatrices) / 4}),
      .updates = floats({context_.cube_cores(), 2, kernels::kMaxDeltaDim, kChunkTokens}),
      .results = floats({rows, spec_.output_width()})};
  for (; launch.stage <= kernels::kGatedNorm; ++launch.stage) {
    if (chunks > 0 || (launch.stage != kernels::kDots && launch.stage != kernels::kSolve))
      context_.launch(launch);
  }
}

}  // namespace sluice::ascend
