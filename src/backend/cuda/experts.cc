#include "backend/cuda/experts.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice::cuda {

CudaExperts::CudaExperts(Context& context, Packer& packer, const MoeSpec& spec,
                         const MoeWeights& weights, const Placement& placement, int rank)
    : context_(context),
      spec_(spec),
      hidden_size_(weights.experts.front().down.rows),
      expert_count_(spec.experts + (spec.shared_width > 0 ? 1 : 0)) {
  for (int viewer = 0; viewer < placement.ranks(); ++viewer) {
    owners_by_rank_.push_back(placement.owners_seen_from(viewer, spec.experts));
    owners_by_rank_.back().resize(expert_count_, viewer);
  }
  const std::vector<int>& owners = owners_by_rank_[rank];
  const auto is_held = [&](int index) {
    return index < spec.experts ? owners[index] == rank : weights.shared.gate.present();
  };
  std::vector<MatrixSource> sources;
  for (int index = 0; index < expert_count_; ++index) {
    const FfnWeights& expert = index < spec.experts ? weights.experts[index] : weights.shared;
    if (index < spec.experts)
      (expert.gate.format == DType::kInt8 ? takes_codes_ : takes_values_) = true;
    if (!is_held(index)) continue;
    // SwiGLU then fills whole lines of BF16, with zeros past the expert's width.
    sources.push_back({{&expert.gate, &expert.up}, /*interleaved=*/true, kLineBytes});
    sources.push_back({{&expert.down}});
  }
  matrices_ = packer.pack(sources);

  std::vector<ExpertView> views(expert_count_);
  auto matrix = matrices_.views.begin();
  for (int index = 0; index < expert_count_; ++index) {
    if (!is_held(index)) continue;
    ExpertView& view = views[index];
    view.gate_up = *matrix++;
    view.down = *matrix++;
    has_int8_down_ = has_int8_down_ || view.down.int8;
    widest_ = std::max(widest_, view.gate_up.outputs / 2);
  }
  owners_ = context.copy_of(owners);
  views_ = context.copy_of(views);
  BumpAllocator size;
  lay_out_scratch(size);
  context.reserve_scratch(size.used());
}

CudaExperts::Scratch CudaExperts::lay_out_scratch(BumpAllocator& allocator) const {
  const int entries = context_.limits().max_batched_tokens * spec_.active_experts();
  const int groups = group_capacity(entries, kGemmShapes[0].rows);
  Scratch scratch;
  scratch.results = {allocator.take<Bf16>(size_t{1} * entries * padded_cols(hidden_size_)),
                     hidden_size_};
  scratch.raw_hidden = {allocator.take<float>(size_t{1} * entries * padded_cols(widest_)), widest_};
  scratch.hidden = lay_out_encoded_rows(allocator, entries, widest_);
  scratch.grouping = {.experts = views_.data<ExpertView>(),
                      .expert_count = expert_count_,
                      .entries = allocator.take<int>(entries),
                      .gate_up_groups = allocator.take<RowGroup>(groups),
                      .down_groups = allocator.take<RowGroup>(groups),
                      .group_count = allocator.take<int>(1)};
  return scratch;
}

int CudaExperts::group_capacity(int entries, int group_rows) const {
  return std::min(entries, entries / group_rows + expert_count_);
}

// An expert that overflows a group has its weights read again, so leave room for the busier ones.
GemmShape CudaExperts::shape_for(int rows) const {
  const int expected_per_expert = rows * spec_.top_k / spec_.experts;
  for (const GemmShape shape : std::span(kGemmShapes).first(3)) {
    if (3 * expected_per_expert <= 2 * shape.rows) return shape;
  }
  return largest_gemm_shape(context_.gpu());
}

void CudaExperts::compute(const ExpertWork& work) const {
  if (work.rows == 0 || matrices_.views.empty()) return;
  BumpAllocator allocator = context_.scratch();
  Scratch scratch = lay_out_scratch(allocator);
  const GemmShape shape = shape_for(work.rows);
  Grouping& grouping = scratch.grouping;
  grouping.expert_of_entry = work.expert_of_entry;
  grouping.entry_count = work.rows * spec_.active_experts();
  grouping.group_rows = shape.rows;
  group_by_expert(context_.gpu(), grouping);

  Gemm gate_up;
  gate_up.shape = shape;
  gate_up.reads_weights_once = work.rows * spec_.top_k / spec_.experts < shape.rows;
  gate_up.group_count = grouping.group_count;
  gate_up.group_capacity = group_capacity(grouping.entry_count, shape.rows);
  gate_up.entries = grouping.entries;
  Gemm down = gate_up;

  gate_up.in = work.in;
  gate_up.groups = grouping.gate_up_groups;
  gate_up.entries_per_row = spec_.active_experts();
  gate_up.column_tiles = ceil_div(2 * widest_, shape.outputs);
  gate_up.epilogue = Epilogue::kSwiglu;
  gate_up.results[0] = scratch.raw_hidden.data;
  gate_up.result_cols = widest_;
  gate_up.hidden = scratch.hidden.values;
  run_gemm(context_.gpu(), gate_up);
  if (has_int8_down_) requantize(context_.gpu(), grouping, scratch.raw_hidden, scratch.hidden);

  down.in = scratch.hidden;
  down.groups = grouping.down_groups;
  down.column_tiles = ceil_div(hidden_size_, shape.outputs);
  std::ranges::copy(work.results, down.results);
  down.entries_per_result = work.rows_per_result * spec_.active_experts();
  down.result_cols = hidden_size_;
  run_gemm(context_.gpu(), down);
}

void CudaExperts::compute_own(const EncodedRows& in, int rows, Choices choices,
                              Bf16* results) const {
  compute({.in = in,
           .rows = rows,
           .expert_of_entry = choices.experts,
           .results = std::span(&results, 1),
           .rows_per_result = rows});
}

Branch CudaExperts::dispatch_ffn(const EncodedRows& in, int rows, Choices choices,
                                 float scale) const {
  BumpAllocator allocator = context_.scratch();
  const Rows<Bf16> results = lay_out_scratch(allocator).results;
  compute_own(in, rows, choices, results.data);
  return {.expert_rows = results, .choices = choices, .scale = scale};
}

}  // namespace sluice::cuda
