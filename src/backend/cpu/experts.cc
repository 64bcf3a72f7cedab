#include "backend/cpu/experts.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "backend/cpu/packing.h"

namespace sluice::cpu {
namespace {

enum MatrixIndex { kGate, kUp, kDown };

}  // namespace

Exchange& MoeWorkspace::exchange_for(const ExchangeShape& shape) {
  const auto found = std::ranges::find(exchanges, shape, &Exchange::shape);
  return found != exchanges.end() ? *found
                                  : exchanges.emplace_back(shape, transport, plan.fused, log);
}

CpuExperts::CpuExperts(Context& context, const MoeSpec& spec, const MoeWeights& weights,
                       const Placement& placement, MoeWorkspace& workspace)
    : context_(context),
      workspace_(workspace),
      shape_{.moe = spec,
             .hidden_size = weights.experts.front().gate.cols,
             .max_tokens = context.limits.max_batched_tokens,
             .ranks = placement.ranks(),
             .wire = workspace.plan.wire_for(
                 workspace.plan.mode_for(context.limits.max_batched_tokens))},
      exchange_(workspace.exchange_for(shape_)),
      first_matrix_(spec.experts + 1),
      holds_shared_(weights.shared.gate.present()),
      widest_(round_up(std::max(spec.width, spec.shared_width), 16)),
      rotation_(weights.experts.front().gate.rotation),
      routed_inputs_(context.kernels, shape_.hidden_size, shape_.max_inputs(), rotation_),
      shared_inputs_(context.kernels, shape_.hidden_size, shape_.max_tokens) {
  const int rank = exchange_.rank();
  owners_ = placement.owners_seen_from(rank, spec.experts);

  std::vector<Weight> held;
  const auto hold = [&](int expert, const FfnWeights& ffn) {
    first_matrix_[expert] = static_cast<int>(held.size());
    held.insert(held.end(), {ffn.gate, ffn.up, ffn.down});
  };
  const std::vector<int>& own_experts = placement.experts_of_rank[rank];
  if (const int slots = workspace.cached_experts; slots > 0 && slots < std::ssize(own_experts)) {
    cache_ = std::make_unique<ExpertCache>(context, weights.experts, slots, workspace.cache_stats);
  } else {
    for (const int expert : own_experts) hold(expert, weights.experts[expert]);
  }
  if (holds_shared_) hold(spec.experts, weights.shared);
  matrices_ = pack(context, held);

  std::vector<PackedMatrix> readers = matrices_;
  if (cache_) readers.insert(readers.begin(), cache_->slot(0), cache_->slot(0) + 3);
  if (!readers.empty()) batch_rows_ = gemm_block_rows(context.kernels, readers.front());
  size_t encoded_row = 0;
  for (size_t index = 0; index < readers.size(); ++index) {
    const PackedMatrix& reader = readers[index];
    if (index % 3 == kDown || context.kernels.needs_even_rows)
      encoded_row =
          std::max(encoded_row, context.kernels.encoded_bytes(reader.format, reader.cols));
    const bool is_shared = holds_shared_ && index + 3 >= readers.size();
    if (index % 3 != kDown) (is_shared ? shared_inputs_ : routed_inputs_).add_reader(reader);
  }

  const size_t hidden_row = widest_ * sizeof(float);
  context.reserve_scratch(std::max(batch_rows_ * (hidden_row + encoded_row) + hidden_row,
                                   2 * sizeof(float) * shape_.hidden_size));
  context.encoded_inputs.reserve(shared_inputs_.bytes());
  workspace.routed_inputs.reserve(routed_inputs_.bytes());
  workspace.wire.reserve(shape_.max_tokens * wire_row_bytes(shape_.wire, shape_.hidden_size));
  workspace.hidden.reserve(hidden_row * batch_rows_ * context.balanced_tasks());
  workspace.results.reserve(sizeof(uint16_t) * shape_.max_tokens * spec.active_experts() *
                            shape_.hidden_size);
  if (spec.shared_width > 0 && !holds_shared_)
    workspace.shared_results.reserve(sizeof(float) * shape_.max_tokens * shape_.hidden_size);
}

void CpuExperts::dispatch_ffn_combine(const ForwardBatch& batch, const MoeInputs& inputs,
                                      float scale, CpuBuffer& residual) const {
  const auto& in = static_cast<const CpuBuffer&>(inputs.rows);
  const auto& routing = static_cast<const CpuRouting&>(inputs.routing);
  const Kernels& kernels = context_.kernels;
  const int cols = shape_.hidden_size;
  // Rows that stay here pass through the wire format too, so no result depends on the placement.
  context_.for_each_row(batch.rows, [&](int row, int thread) {
    std::byte* wire = workspace_.wire.data() + row * wire_row_bytes(shape_.wire, cols);
    auto* floats = context_.scratch<float>(thread);
    if (rotation_ > 0) rotate_blocks(in.row(row), cols, rotation_, floats);
    kernels.to_wire(shape_.wire, rotation_ > 0 ? floats : in.row(row), cols, wire);
    accept_row(wire, row, thread);
    if (!holds_shared_) return;
    kernels.round_to_bf16(in.row(row), cols, floats);
    shared_inputs_.encode(floats, floats + cols, context_.encoded_inputs.data(), row);
  });

  auto* const results = workspace_.results.data<uint16_t>();
  exchange_.run({.worker = *this,
                 .owners = owners_,
                 .mode = workspace_.plan.mode_for(batch.step.max_rank_rows),
                 .tokens = batch.rows,
                 .max_rank_tokens = batch.step.max_rank_rows,
                 .experts = routing.experts.data(),
                 .rows = workspace_.wire.data(),
                 .results = results,
                 .has_shared_expert = holds_shared_});

  const std::span shared(
      workspace_.shared_results.data<float>(),
      inputs.shared_results != nullptr ? static_cast<size_t>(batch.rows) * cols : 0);
  if (inputs.shared_results != nullptr) inputs.shared_results->read(0, shared);
  const int active_experts = shape_.moe.active_experts();
  context_.for_each_row(batch.rows, [&](int row, int) {
    const size_t pair = static_cast<size_t>(row) * active_experts;
    if (!shared.empty()) {
      std::ranges::transform(shared.subspan(static_cast<size_t>(row) * cols, cols),
                             results + (pair + shape_.moe.top_k) * cols, float_to_bf16);
    }
    kernels.combine(results + pair * cols, &routing.weights[pair], active_experts, cols, scale,
                    residual.row(row));
  });
}

void CpuExperts::accept_row(const std::byte* wire, int input, int thread) const {
  routed_inputs_.encode_wire(shape_.wire, wire, context_.scratch<float>(thread),
                             workspace_.routed_inputs.data(), input);
}

void CpuExperts::accept(int first_input, int count, const std::byte* rows, size_t stride) const {
  context_.for_each_row(count, [&](int row, int thread) {
    accept_row(rows + row * stride, first_input + row, thread);
  });
}

void CpuExperts::compute(std::span<ExpertBatch> batches) const {
  if (!cache_) return compute_held(batches);
  cache_->run(batches, [&](std::span<ExpertBatch> held) { compute_held(held); });
}

void CpuExperts::compute_held(std::span<ExpertBatch> batches) const {
  // The longest first, so that threads finish together.
  std::ranges::sort(batches, {}, [](const ExpertBatch& batch) {
    return std::pair(-std::ssize(batch.rows), batch.expert);
  });
  std::ssize(batches) >= context_.balanced_tasks() ? compute_whole(batches)
                                                   : compute_in_parts(batches);
}

// A thread takes a batch all the way, and its hidden rows never leave that core's cache. It claims
// the next before it has finished, so that those weights can be on their way.
void CpuExperts::compute_whole(std::span<const ExpertBatch> batches) const {
  std::atomic<size_t> claimed = 0;
  const auto claim = [&] {
    const size_t index = claimed++;
    return index < batches.size() ? &batches[index] : nullptr;
  };
  context_.pool.run(context_.pool.size(), [&](int, int thread) {
    auto* hidden = context_.scratch<float>(thread);
    auto* after_hidden = reinterpret_cast<std::byte*>(hidden + hidden_floats());
    for (const ExpertBatch* next = claim(); next != nullptr;) {
      const ExpertBatch& batch = *next;
      gate_and_up(batch, 0, 1, hidden, after_hidden);
      next = claim();
      down(batch, 0, 1, hidden, after_hidden, next);
    }
  });
}

// With too few batches to go round, threads share each one's outputs: a node's threads those that
// it holds.
void CpuExperts::compute_in_parts(std::span<const ExpertBatch> batches) const {
  const auto count = static_cast<int>(batches.size());
  const int wanted = ceil_div(context_.balanced_tasks(), count);
  const auto for_each_part = [&](int outputs, auto work) {
    const int nodes = context_.pool.nodes();
    const int panels = ceil_div(outputs, context_.kernels.panel_width);
    const int per_node = ceil_div(std::min(wanted, panels), nodes);
    context_.pool.run(nodes * count * per_node, [&](int task, int thread) {
      const int batch = task / per_node % count;
      const int part = task / per_node / count * per_node + task % per_node;
      work(batches[batch], part, nodes * per_node,
           workspace_.hidden.data<float>() + batch * hidden_floats(), thread);
    });
  };
  for_each_part(widest_,
                [&](const ExpertBatch& batch, int part, int parts, float* hidden, int thread) {
                  gate_and_up(batch, part, parts, hidden, context_.scratch(thread));
                });
  for_each_part(shape_.hidden_size,
                [&](const ExpertBatch& batch, int part, int parts, float* hidden, int thread) {
                  down(batch, part, parts, hidden, context_.scratch(thread));
                });
}

// Where the kernels cannot take scattered rows, copies them together into `scratch`.
void CpuExperts::find_inputs(const ExpertBatch& batch, const PackedMatrix& reader,
                             std::byte* scratch, const std::byte** inputs) const {
  const bool gathers = context_.kernels.needs_even_rows && batch.rows.size() > 1;
  const size_t bytes = context_.kernels.encoded_bytes(reader.format, reader.cols);
  for (size_t row = 0; row < batch.rows.size(); ++row) {
    const int input = batch.rows[row].input;
    const std::byte* encoded =
        batch.expert == shape_.moe.experts
            ? shared_inputs_.row(context_.encoded_inputs.data(), reader, input)
            : routed_inputs_.row(workspace_.routed_inputs.data(), reader, input);
    if (gathers) std::memcpy(scratch + row * bytes, encoded, bytes);
    inputs[row] = gathers ? scratch + row * bytes : encoded;
  }
}

void CpuExperts::gate_and_up(const ExpertBatch& batch, int part, int parts, float* hidden,
                             std::byte* scratch) const {
  const std::byte* inputs[kMaxGemmRows];
  void* outputs[kMaxGemmRows];
  const auto rows = static_cast<int>(batch.rows.size());
  for (int row = 0; row < rows; ++row) outputs[row] = hidden + static_cast<size_t>(row) * widest_;
  const PackedMatrix& gate = matrix(batch.expert, kGate);
  for (const MatrixIndex index : {kGate, kUp}) {
    const PackedMatrix& weights = matrix(batch.expert, index);
    if (index == kGate || !EncodedRows::are_shared(gate, weights))
      find_inputs(batch, weights, scratch, inputs);
    const Range panels = Range::part_of(weights.panels, parts, part);
    context_.kernels.gemm({.matrix = &weights,
                           .first_panel = panels.first,
                           .end_panel = panels.end(),
                           .rows = rows,
                           .inputs = inputs,
                           .outputs = outputs,
                           .epilogue = index == kGate ? Epilogue::kStore : Epilogue::kSwiglu});
  }
}

void CpuExperts::down(const ExpertBatch& batch, int part, int parts, const float* hidden,
                      std::byte* scratch, const ExpertBatch* next) const {
  const PackedMatrix& weights = matrix(batch.expert, kDown);
  const size_t encoded_row = context_.kernels.encoded_bytes(weights.format, weights.cols);
  auto* const rotated = reinterpret_cast<float*>(scratch + batch_rows_ * encoded_row);
  const std::byte* inputs[kMaxGemmRows];
  void* outputs[kMaxGemmRows];
  const auto rows = static_cast<int>(batch.rows.size());
  for (int row = 0; row < rows; ++row) {
    const float* values = hidden + static_cast<size_t>(row) * widest_;
    if (weights.rotation > 0) rotate_blocks(values, weights.cols, weights.rotation, rotated);
    std::byte* encoded = scratch + row * encoded_row;
    context_.kernels.encode(weights.format, weights.rotation > 0 ? rotated : values, weights.cols,
                            encoded);
    inputs[row] = encoded;
    outputs[row] = batch.rows[row].result;
  }
  const Range panels = Range::part_of(weights.panels, parts, part);
  context_.kernels.gemm({.matrix = &weights,
                         .first_panel = panels.first,
                         .end_panel = panels.end(),
                         .rows = rows,
                         .inputs = inputs,
                         .outputs = outputs,
                         .epilogue = Epilogue::kStoreBf16,
                         .next = next != nullptr ? matrix(next->expert, kGate).data[0] : nullptr});
}

}  // namespace sluice::cpu
