#include "backend/cuda/experts.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice::cuda {

CudaExperts::CudaExperts(Context& context, Packer& packer, const MoeSpec& spec,
                         const std::vector<const FfnWeights*>& experts, int hidden_size,
                         int max_rows)
    : context_(context),
      spec_(spec),
      hidden_size_(hidden_size),
      max_rows_(max_rows),
      expert_count_(static_cast<int>(experts.size())) {
  std::vector<MatrixSource> sources;
  for (const FfnWeights* expert : experts) {
    // SwiGLU then fills whole lines of BF16, with zeros past the expert's width.
    sources.push_back({{&expert->gate, &expert->up}, /*interleaved=*/true, kLineBytes});
    sources.push_back({{&expert->down}});
  }
  matrices_ = packer.pack(sources);
  std::vector<ExpertView> views;
  for (size_t i = 0; i < sources.size(); i += 2) {
    views.push_back({matrices_.views[i], matrices_.views[i + 1]});
    widest_ = std::max(widest_, matrices_.views[i].outputs / 2);
  }
  views_ = context.copy_of(views);
  Carver size;
  carve_scratch(size);
  context.reserve_scratch(size.used());
}

CudaExperts::Scratch CudaExperts::carve_scratch(Carver& carver) const {
  const int entries = max_rows_ * spec_.slots();
  const int groups = most_groups(entries, kGemmShapes[0].rows);
  Scratch scratch;
  scratch.results = {carver.take<Bf16>(size_t{1} * entries * padded_cols(hidden_size_)),
                     hidden_size_};
  scratch.raw_hidden = {carver.take<float>(size_t{1} * entries * padded_cols(widest_)), widest_};
  scratch.hidden = carve_encoded_rows(carver, entries, widest_);
  scratch.grouping = {.experts = views_.data<ExpertView>(),
                      .expert_count = expert_count_,
                      .entries = carver.take<int>(entries),
                      .gate_up_groups = carver.take<RowGroup>(groups),
                      .down_groups = carver.take<RowGroup>(groups),
                      .finished_tiles = carver.take<int>(groups),
                      .group_count = carver.take<int>(1)};
  return scratch;
}

int CudaExperts::most_groups(int entries, int group_rows) const {
  return std::min(entries, entries / group_rows + expert_count_);
}

// An expert that overflows a group has its weights read again, so leave room for the busier ones.
GemmShape CudaExperts::shape_for(int expected_per_expert) const {
  for (const GemmShape shape : std::span(kGemmShapes).first(3)) {
    if (3 * expected_per_expert <= 2 * shape.rows) return shape;
  }
  return largest_gemm_shape(context_.gpu());
}

void CudaExperts::compute(const ExpertWork& work) const {
  if (work.rows == 0 || expert_count_ == 0) return;
  Carver carver = context_.scratch();
  Scratch scratch = carve_scratch(carver);
  const GemmShape shape = shape_for(work.expected_per_expert);
  Grouping& grouping = scratch.grouping;
  grouping.expert_of_entry = work.expert_of_entry;
  grouping.entry_count = work.rows * spec_.slots();
  grouping.group_rows = shape.rows;
  group_by_expert(context_.gpu(), grouping);

  Gemm gate_up;
  gate_up.shape = shape;
  gate_up.group_count = grouping.group_count;
  gate_up.most_groups = most_groups(grouping.entry_count, shape.rows);
  gate_up.entries = grouping.entries;
  Gemm down = gate_up;

  gate_up.in = work.in;
  gate_up.groups = grouping.gate_up_groups;
  gate_up.entries_per_row = spec_.slots();
  gate_up.column_tiles = ceil_div(2 * widest_, shape.outputs);
  gate_up.epilogue = Epilogue::kSwiglu;
  gate_up.results[0] = scratch.raw_hidden.data;
  gate_up.result_cols = widest_;
  gate_up.hidden = scratch.hidden;
  gate_up.finished_tiles = grouping.finished_tiles;
  run_gemm(context_.gpu(), gate_up);

  down.in = scratch.hidden;
  down.groups = grouping.down_groups;
  down.groups_are_ready = true;
  down.column_tiles = ceil_div(hidden_size_, shape.outputs);
  std::ranges::copy(work.results, down.results);
  down.entries_per_result = work.rows_per_result * spec_.slots();
  down.result_cols = hidden_size_;
  run_gemm(context_.gpu(), down);
}

Branch CudaExperts::dispatch_ffn(const EncodedRows& in, int rows, Choices choices,
                                 float scale) const {
  Carver carver = context_.scratch();
  Branch branch;
  branch.expert_rows = carve_scratch(carver).results;
  branch.choices = choices;
  branch.scale = scale;
  compute({.in = in,
           .rows = rows,
           .expert_of_entry = choices.experts,
           .expected_per_expert = rows * spec_.top_k / spec_.experts,
           .results = std::span(&branch.expert_rows.data, 1),
           .rows_per_result = rows});
  return branch;
}

}  // namespace sluice::cuda
