#pragma once

// FP8 panels on AMX. A few blocks of weights at a time are expanded to BF16 in L1, and every tile
// of rows passes over them. The vector unit applies the scales.

#include <algorithm>
#include <optional>

#include "backend/cpu/kernels/amx_tiles.h"

namespace sluice::cpu::SLUICE_ISA::amx {

class Fp8Product {
  using Format = Fp8Format;

 public:
  explicit Fp8Product(const PanelProduct& product)
      : product_(product),
        blocks_(product.k_steps / kBlockSteps),
        span_blocks_(span_cols(product.scaling) / kScaleBlock),
        weights_(product.weights),
        prefetch_{product.upcoming,
                  block_bytes<Format>(product.scaling) / (1 + ceil_div(product.rows, kTileRows))} {}

  void multiply() {
    for (int first = 0; first < blocks_;) {
      const int end = expand(first);
      for (int row = 0; row < product_.rows; row += kTileRows) {
        registers_.shape(rows_from(row), kBlockTileSteps);
        for (int run = 0; run < run_count_; ++run) multiply_run(runs_[run], first, row);
      }
      scale_pending();
      first = end;
    }
  }

 private:
  static constexpr int kBlockTileSteps = kScaleBlock / 2;
  static constexpr int kRunBlocks = 4;
  static constexpr int kHeldBlocks = 8;

  // Blocks whose sums are scaled together. Runs are counted from the start of a span, so they are
  // the same however the panel is cut into chunks.
  struct Run {
    Floats scales[kPanelVectors];
    int first_block;
    int end_block;
  };

  // Sums that are on their way from the tile registers to memory.
  struct Pending {
    const Run* run;
    int row;
  };

  int rows_from(int row) const { return std::min(kTileRows, product_.rows - row); }
  const std::byte* inputs_at(int row, int block) const {
    return product_.inputs[row] + product_.input_offset + block * kBlockSteps * Format::kInputBytes;
  }

  // Fills `runs_` and `expanded_` from block `first` on, and returns the block after them.
  int expand(int first) {
    int block = first;
    for (run_count_ = 0; block < blocks_ && block - first + kRunBlocks <= kHeldBlocks;) {
      const int in_span = block % span_blocks_;
      if (in_span == 0) {
        span_scales_ = weights_;
        weights_ += kPanelWidth * span_scale_bytes(product_.scaling);
      }
      Run& run = runs_[run_count_++];
      std::ranges::fill(run.scales, splat(1));
      if (product_.scaling.group > 0) load_scales(product_.scaling.type, span_scales_, run.scales);
      run.first_block = block;
      run.end_block = block + std::min({kRunBlocks, span_blocks_ - in_span, blocks_ - block});
      for (; block < run.end_block; ++block) {
        prefetch_.advance();
        Format::expand_block(weights_, expanded_[block - first]);
        weights_ += kBlockSteps * kPanelStepBytes<Format>;
      }
    }
    return block;
  }

  // The run before is scaled while the tiles work on this one.
  SLUICE_INLINE void multiply_run(const Run& run, int first_held, int row) {
    const size_t stride = input_stride(product_);
    zero_sums();
    for (int block = run.first_block; block < run.end_block; ++block) {
      add_across_panel<Weights::kBf16>(
          inputs_at(row, block), stride,
          reinterpret_cast<const std::byte*>(expanded_[block - first_held]));
      prefetch_.advance();
    }
    scale_pending();
    store_sums(sums_);
    pending_ = {&run, row};
  }

  SLUICE_INLINE void scale_pending() {
    if (!pending_) return;
    const auto [scales, block, end_block] = *pending_->run;
    const int first_row = pending_->row;
    const int rows = rows_from(first_row);
    const bool has_totals = product_.accumulate || block > 0;
    float* totals = product_.sums + first_row * kPanelWidth;
    for (int row = 0; row < rows; ++row, totals += kPanelWidth) {
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats total = has_totals ? load(totals + v * kLanes) : Floats{};
        store(mul_add(sums_[row][v], scales[v], total), totals + v * kLanes);
      }
    }
    pending_.reset();
  }

  Words expanded_[kHeldBlocks][kBlockTileSteps * kPanelVectors];
  Floats sums_[kTileRows][kPanelVectors];
  Run runs_[kHeldBlocks];
  const PanelProduct& product_;
  int blocks_;
  int span_blocks_;
  int run_count_ = 0;
  const std::byte* weights_;  // the next to be expanded
  const std::byte* span_scales_ = nullptr;
  Prefetch prefetch_;
  std::optional<Pending> pending_;
  Registers registers_;
};

}  // namespace sluice::cpu::SLUICE_ISA::amx
