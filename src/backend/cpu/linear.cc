#include "backend/cpu/linear.h"

#include <unistd.h>

#include <algorithm>

namespace sluice::cpu {
namespace {

constexpr int kMaxSplitRows = 48;  // more rows are enough for threads to share instead

size_t partial_floats(const Kernels& kernels, const PackedMatrix& part, size_t rows) {
  return rows * kernels.panel_width * part.panels * part.splits;
}

}  // namespace

int gemm_block_rows(const Kernels& kernels, const PackedMatrix& matrix) {
  constexpr int kTileMultiple = 12;  // whole tiles, whether they hold 4 rows or 6
  constexpr int kMinRows = 48;       // fewer would be bound by reading the weights again
  static const int64_t l2_bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10);
  const auto fitting =
      static_cast<int>(l2_bytes / 2 / kernels.encoded_bytes(matrix.format, matrix.cols));
  return std::clamp(fitting / kTileMultiple * kTileMultiple, kMinRows, kMaxGemmRows);
}

CpuLinear::CpuLinear(Context& context, std::span<const Weight> parts, int split_cols)
    : context_(context),
      parts_(pack(context, parts)),
      inputs_(context.kernels, parts.front().cols, context.limits.max_batched_tokens) {
  const int split_rows = std::min(kMaxSplitRows, context.limits.max_batched_tokens);
  size_t partials = 0;
  int splits = 1;
  for (PackedMatrix& part : parts_) {
    split_sums(part, split_cols);
    inputs_.add_reader(part);
    outputs_ += part.rows;
    node_panels_ += ceil_div(part.panels, context.pool.nodes());
    splits = std::max(splits, part.splits);
    partials += partial_floats(context.kernels, part, split_rows);
  }
  block_rows_ = gemm_block_rows(context.kernels, parts_.front());
  context.encoded_inputs.reserve(inputs_.bytes());
  context.reserve_scratch(parts_.front().cols * sizeof(float));

  constexpr int kMinThreadPanels = 3;  // with fewer, threads would finish far apart
  const int panels = node_panels_ * context.pool.nodes();
  if (panels < kMinThreadPanels * context.pool.size())
    shared_splits_ = std::min(splits, ceil_div(context.balanced_tasks(), panels));
  if (shared_splits_ > 1) context.between_stages.reserve(partials * sizeof(float));
}

void CpuLinear::apply(const float* in, int rows, Epilogue epilogue, float scale, float* out,
                      Range wanted) const {
  if (rows == 0) return;
  context_.for_each_row(rows, [&](int row, int thread) {
    inputs_.encode(in + static_cast<size_t>(row) * first_part().cols,
                   context_.scratch<float>(thread), context_.encoded_inputs.data(), row);
    float* values = out + static_cast<size_t>(row) * outputs_;
    std::fill(values, values + std::min(wanted.first, outputs_), kForbidden);
    std::fill(values + std::min(wanted.end(), outputs_), values + outputs_, kForbidden);
  });
  const Call call = {rows, epilogue, scale, out, wanted};
  shares_splits(call) ? multiply_in_splits(call) : multiply_whole(call);
}

bool CpuLinear::shares_splits(const Call& call) const {
  return shared_splits_ > 1 && call.rows <= kMaxSplitRows;
}

// A task is a block of rows times a strip of one node's panels. Neighbouring tasks share the strip,
// so it comes from memory once and from the shared cache after that.
void CpuLinear::multiply_whole(const Call& call) const {
  const int nodes = context_.pool.nodes();
  const int threads = context_.pool.size();
  constexpr int kTileRows = 4;
  const int blocks =
      std::max(ceil_div(call.rows, block_rows_),
               std::min(ceil_div(threads, nodes * node_panels_), ceil_div(call.rows, kTileRows)));
  constexpr int kWidestStrip = 1024;  // so that no task is long enough to look like a stall
  // A row or two are bound by memory, which is read faster in long runs.
  const int tasks = context_.balanced_tasks() / (call.rows <= 2 && threads > 1 ? 4 : 1);
  const int strips =
      std::clamp(ceil_div(tasks, nodes), ceil_div(node_panels_, kWidestStrip), node_panels_);
  context_.pool.run(nodes * strips * blocks, [&](int task, int) {
    for_each_product(call, Range::part_of(call.rows, blocks, task % blocks), task / blocks / strips,
                     strips, task / blocks % strips,
                     [&](const Gemm& product) { context_.kernels.gemm(product); });
  });
}

// A task is some splits of one panel.
void CpuLinear::multiply_in_splits(const Call& call) const {
  const Kernels& kernels = context_.kernels;
  const int nodes = context_.pool.nodes();
  const Range rows = {0, call.rows};
  context_.pool.run(nodes * node_panels_ * shared_splits_, [&](int task, int) {
    const int panel = task / shared_splits_;
    for_each_product(call, rows, panel / node_panels_, node_panels_, panel % node_panels_,
                     [&](const Gemm& product) {
                       const Range splits = Range::part_of(product.matrix->splits, shared_splits_,
                                                           task % shared_splits_);
                       kernels.sum_splits(product, splits.first, splits.end());
                     });
  });

  const auto merge = [&](int node, int strips, int strip) {
    for_each_product(call, rows, node, strips, strip,
                     [&](const Gemm& product) { kernels.merge_splits(product); });
  };
  if (call.rows <= Context::kMinTaskRows) {
    for (int node = 0; node < nodes; ++node) merge(node, 1, 0);
    return;
  }
  context_.pool.run(nodes * node_panels_, [&](int task, int) {
    merge(task / node_panels_, node_panels_, task % node_panels_);
  });
}

void CpuLinear::for_each_product(const Call& call, Range rows, int node, int strips, int strip,
                                 FunctionRef<void(const Gemm&)> use) const {
  const std::byte* inputs[kMaxGemmRows];
  void* outputs[kMaxGemmRows];
  const int width = context_.kernels.panel_width;
  // Counted from the start of the node's share of each part in turn.
  Range panels = Range::part_of(node_panels_, strips, strip);
  int first_output = 0;
  size_t first_partial = 0;
  for (const PackedMatrix& part : parts_) {
    const Range share = Range::part_of(part.panels, context_.pool.nodes(), node);
    const int first_panel = std::max(share.first + std::max(panels.first, 0),
                                     (call.wanted.first - first_output) / width);
    const int end_panel = std::min(share.first + std::min(panels.end(), share.size),
                                   (call.wanted.end() - first_output - 1) / width + 1);
    if (first_panel < end_panel) {
      for (int row = rows.first; row < rows.end(); ++row) {
        inputs[row - rows.first] = inputs_.row(context_.encoded_inputs.data(), part, row);
        outputs[row - rows.first] = call.out + first_output + static_cast<size_t>(row) * outputs_;
      }
      use({.matrix = &part,
           .first_panel = first_panel,
           .end_panel = end_panel,
           .rows = rows.size,
           .inputs = inputs,
           .outputs = outputs,
           .epilogue = call.epilogue,
           .scale = call.scale,
           .partials = shares_splits(call) ? context_.between_stages.data<float>() + first_partial
                                           : nullptr});
    }
    panels.first -= share.size;
    first_output += part.rows;
    first_partial += partial_floats(context_.kernels, part, call.rows);
  }
}

}  // namespace sluice::cpu
