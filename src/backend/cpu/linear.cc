#include "backend/cpu/linear.h"

#include <unistd.h>

#include <algorithm>

#include "backend/cpu/packing.h"

namespace sluice::cpu {

int gemm_block_rows(const Kernels& kernels, const PackedMatrix& matrix) {
  constexpr int kTileMultiple = 12;  // whole tiles, whether they hold 4 rows or 6
  constexpr int kMinRows = 48;       // fewer would be bound by reading the weights again
  static const int64_t l2_bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10);
  const auto fitting =
      static_cast<int>(l2_bytes / 2 / kernels.encoded_bytes(matrix.format, matrix.cols));
  return std::clamp(fitting / kTileMultiple * kTileMultiple, kMinRows, kMaxGemmRows);
}

CpuLinear::CpuLinear(Context& context, std::span<const Weight> parts, int splits)
    : context_(context),
      parts_(pack(context, parts)),
      splits_(splits),
      inputs_(context.kernels, parts.front().cols, context.limits.max_batched_tokens * splits) {
  for (const PackedMatrix& part : parts_) {
    inputs_.add_reader(part);
    outputs_ += part.rows;
    node_panels_ += ceil_div(part.panels, context.pool.nodes());
  }
  block_rows_ = gemm_block_rows(context.kernels, parts_.front());
  context.encoded_inputs.reserve(inputs_.bytes());
  context.reserve_scratch(parts_.front().cols * sizeof(float));
}

void CpuLinear::apply(const float* in, int rows, Epilogue epilogue, float scale, float* out,
                      Range wanted) const {
  if (rows == 0) return;
  std::byte* encoded = context_.encoded_inputs.data();
  context_.for_each_row(rows, [&](int row, int thread) {
    for (int run = row * splits_; run < (row + 1) * splits_; ++run) {
      inputs_.encode(in + static_cast<size_t>(run) * first_part().cols,
                     context_.scratch<float>(thread), encoded, run);
    }
    float* values = out + static_cast<size_t>(row) * outputs_;
    std::fill(values, values + std::min(wanted.first, outputs_), kForbidden);
    std::fill(values + std::min(wanted.end(), outputs_), values + outputs_, kForbidden);
  });

  // A task is a block of rows times a strip of one node's panels. Neighbouring tasks share the
  // strip, so it comes from memory once and from the shared cache after that.
  const int blocks = ceil_div(rows, block_rows_);
  const int nodes = context_.pool.nodes();
  constexpr int kWidestStrip = 1024;  // so that no task is long enough to look like a stall
  // A row or two are bound by memory, which is read faster in long runs.
  const int tasks = context_.balanced_tasks() / (rows <= 2 && context_.pool.size() > 1 ? 4 : 1);
  const int strips =
      std::clamp(ceil_div(tasks, nodes), ceil_div(node_panels_, kWidestStrip), node_panels_);
  context_.pool.run(nodes * strips * blocks, [&](int task, int) {
    const Span block(rows, blocks, task % blocks);
    Span strip(node_panels_, strips, task / blocks % strips);
    const std::byte* inputs[kMaxGemmRows];
    void* outputs[kMaxGemmRows];
    const int width = context_.kernels.panel_width;
    int first_output = 0;
    for (const PackedMatrix& part : parts_) {
      const Span share(part.panels, nodes, task / blocks / strips);
      const int first_panel =
          std::max(share.begin + std::max(strip.begin, 0), (wanted.first - first_output) / width);
      const int end_panel = std::min(share.begin + std::min(strip.end, share.size()),
                                     (wanted.end() - first_output - 1) / width + 1);
      if (first_panel < end_panel) {
        const auto split = static_cast<int>((&part - parts_.data()) * splits_ / std::ssize(parts_));
        for (int row = block.begin; row < block.end; ++row) {
          inputs[row - block.begin] = inputs_.row(encoded, part, row * splits_ + split);
          outputs[row - block.begin] = out + first_output + static_cast<size_t>(row) * outputs_;
        }
        context_.kernels.gemm({.matrix = &part,
                               .first_panel = first_panel,
                               .end_panel = end_panel,
                               .rows = block.size(),
                               .inputs = inputs,
                               .outputs = outputs,
                               .epilogue = epilogue,
                               .scale = scale});
      }
      strip.begin -= share.size();
      strip.end -= share.size();
      first_output += part.rows;
    }
  });
}

}  // namespace sluice::cpu
