#include "backend/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cpu/packing.h"

namespace sluice::cpu {
namespace {

enum MatrixIndex { kGate, kUp, kDown };

std::vector<Weight> in_order_of_use(const MoeWeights& weights) {
  std::vector<Weight> matrices;
  const auto add = [&](const FfnWeights& ffn) {
    matrices.insert(matrices.end(), {ffn.gate, ffn.up, ffn.down});
  };
  std::ranges::for_each(weights.experts, add);
  if (weights.shared.gate.present()) add(weights.shared);
  return matrices;
}

}  // namespace

CpuExperts::CpuExperts(Context& context, const MoeSpec& spec, const MoeWeights& weights,
                       MoeWorkspace& workspace)
    : context_(context),
      spec_(spec),
      workspace_(workspace),
      matrices_(pack(context, in_order_of_use(weights))),
      hidden_size_(matrices_.front().cols),
      widest_(round_up(std::max(spec.width, spec.shared_width), 16)),
      batch_rows_(gemm_block_rows(context.kernels, matrices_.front())),
      inputs_(context.kernels, hidden_size_, context.limits.max_batched_tokens) {
  for (size_t i = 0; i < matrices_.size(); ++i) {
    if (i % 3 != kDown) inputs_.add_format(matrices_[i].format);
  }
  context.encoded_inputs.reserve(inputs_.bytes());
  const size_t hidden_row = widest_ * sizeof(float);
  const size_t encoded_row = context.kernels.encoded_bytes(DType::kF32, widest_);
  context.reserve_scratch(
      std::max(batch_rows_ * (hidden_row + encoded_row), hidden_size_ * sizeof(float)));

  const size_t pairs = static_cast<size_t>(context.limits.max_batched_tokens) * spec.slots();
  workspace.pairs.reserve(pairs);
  workspace.cursors.reserve(spec.experts + 1);
  workspace.batches.reserve(spec.experts + 1 + pairs / batch_rows_);
  workspace.hidden.reserve(
      std::min<size_t>(pairs, static_cast<size_t>(context.balanced_tasks()) * batch_rows_) *
      hidden_row);
  workspace.results.reserve(pairs * hidden_size_ * sizeof(uint16_t));
}

void CpuExperts::dispatch_ffn_combine(const CpuBuffer& in, int rows, const CpuRouting& routing,
                                      float scale, CpuBuffer& residual) const {
  const Kernels& kernels = context_.kernels;
  context_.for_each_row(rows, [&](int row, int thread) {
    auto* rounded = context_.scratch<float>(thread);
    kernels.round_to_bf16(in.row(row), hidden_size_, rounded);
    inputs_.encode(rounded, context_.encoded_inputs.data(), row);
  });
  group_by_expert(rows, routing);
  run_batches();

  context_.for_each_row(rows, [&](int row, int) {
    const size_t pair = static_cast<size_t>(row) * spec_.slots();
    if (routing.experts[pair] < 0) {
      std::fill_n(residual.row(row), hidden_size_, NAN);
      return;
    }
    kernels.combine(workspace_.results.data<uint16_t>() + pair * hidden_size_,
                    &routing.weights[pair], spec_.slots(), hidden_size_, scale, residual.row(row));
  });
}

void CpuExperts::group_by_expert(int rows, const CpuRouting& routing) const {
  const int pairs = rows * spec_.slots();
  std::vector<int32_t>& cursors = workspace_.cursors;
  cursors.assign(spec_.experts + 1, 0);
  for (int pair = 0; pair < pairs; ++pair) {
    if (routing.experts[pair] >= 0) ++cursors[routing.experts[pair]];
  }

  workspace_.batches.clear();
  int placed = 0;
  for (int expert = 0; expert <= spec_.experts; ++expert) {
    const int count = std::exchange(cursors[expert], placed);
    const int batches = ceil_div(count, batch_rows_);
    for (int batch = 0; batch < batches; ++batch) {
      const Span span(count, batches, batch);
      workspace_.batches.push_back({expert, placed + span.begin, span.size()});
    }
    placed += count;
  }
  // The longest first, so that threads finish together.
  std::ranges::sort(workspace_.batches, {},
                    [](const ExpertBatch& batch) { return std::pair(-batch.rows, batch.first); });

  workspace_.pairs.resize(placed);
  for (int pair = 0; pair < pairs; ++pair) {
    if (routing.experts[pair] >= 0) workspace_.pairs[cursors[routing.experts[pair]]++] = pair;
  }
}

void CpuExperts::run_batches() const {
  const std::vector<ExpertBatch>& batches = workspace_.batches;
  const auto count = static_cast<int>(batches.size());
  if (count == 0) return;
  const int parts = ceil_div(context_.balanced_tasks(), count);
  if (parts == 1) {
    // A thread takes a batch all the way, and its hidden rows never leave that core's cache.
    context_.pool.run(count, [&](int task, int thread) {
      auto* hidden = context_.scratch<float>(thread);
      gate_and_up(batches[task], 0, 1, hidden);
      down(batches[task], 0, 1, hidden,
           reinterpret_cast<std::byte*>(hidden + static_cast<size_t>(batch_rows_) * widest_));
    });
    return;
  }
  // Too few batches to go round, so threads share each one's outputs.
  const auto hidden_of = [&](const ExpertBatch& batch) {
    return workspace_.hidden.data<float>() + static_cast<size_t>(batch.first) * widest_;
  };
  context_.pool.run(count * parts, [&](int task, int) {
    const ExpertBatch& batch = batches[task / parts];
    gate_and_up(batch, task % parts, parts, hidden_of(batch));
  });
  context_.pool.run(count * parts, [&](int task, int thread) {
    const ExpertBatch& batch = batches[task / parts];
    down(batch, task % parts, parts, hidden_of(batch), context_.scratch(thread));
  });
}

void CpuExperts::gate_and_up(const ExpertBatch& batch, int part, int parts, float* hidden) const {
  const std::byte* inputs[kMaxGemmRows];
  void* outputs[kMaxGemmRows];
  for (const MatrixIndex index : {kGate, kUp}) {
    const PackedMatrix& weights = matrix(batch.expert, index);
    for (int row = 0; row < batch.rows; ++row) {
      const int token = workspace_.pairs[batch.first + row] / spec_.slots();
      inputs[row] = inputs_.row(context_.encoded_inputs.data(), weights.format, token);
      outputs[row] = hidden + static_cast<size_t>(row) * widest_;
    }
    const Span panels(weights.panels, parts, part);
    context_.kernels.gemm({.matrix = &weights,
                           .first_panel = panels.begin,
                           .end_panel = panels.end,
                           .rows = batch.rows,
                           .inputs = inputs,
                           .outputs = outputs,
                           .epilogue = index == kGate ? Epilogue::kStore : Epilogue::kSwiglu});
  }
}

void CpuExperts::down(const ExpertBatch& batch, int part, int parts, const float* hidden,
                      std::byte* scratch) const {
  const PackedMatrix& weights = matrix(batch.expert, kDown);
  const size_t encoded_row = context_.kernels.encoded_bytes(weights.format, weights.cols);
  const std::byte* inputs[kMaxGemmRows];
  void* outputs[kMaxGemmRows];
  for (int row = 0; row < batch.rows; ++row) {
    std::byte* encoded = scratch + row * encoded_row;
    context_.kernels.encode(weights.format, hidden + static_cast<size_t>(row) * widest_,
                            weights.cols, encoded);
    inputs[row] = encoded;
    const size_t pair = workspace_.pairs[batch.first + row];
    outputs[row] = workspace_.results.data<uint16_t>() + pair * hidden_size_;
  }
  const Span panels(weights.panels, parts, part);
  context_.kernels.gemm({.matrix = &weights,
                         .first_panel = panels.begin,
                         .end_panel = panels.end,
                         .rows = batch.rows,
                         .inputs = inputs,
                         .outputs = outputs,
                         .epilogue = Epilogue::kStoreBf16});
}

}  // namespace sluice::cpu
