#pragma once

// The formats of block_formats.h on AMX. An expanded block is a tile of weights as it stands. The
// vector unit scales the sums of each block while the tiles work on the next.

#include <algorithm>

#include "backend/cpu/kernels/amx_tiles.h"
#include "backend/cpu/kernels/block_tiles.h"

namespace sluice::cpu::SLUICE_ISA::amx {

template <typename Products, bool kHasOffsets>
__attribute__((noinline)) void multiply_run(const PanelProduct& product, const ExpandedRun<1>& run,
                                            Registers& registers, Prefetch& prefetch) {
  const size_t stride = input_stride(product);
  Words sums[kTileRows][kPanelVectors];
  for (int first_row = 0; first_row < product.rows; first_row += kTileRows) {
    const int rows = std::min(kTileRows, product.rows - first_row);
    const auto* inputs =
        reinterpret_cast<const std::byte*>(input_blocks(product, first_row) + run.first);
    float* const totals = product.sums + first_row * kPanelWidth;
    const auto scale_sums = [&](int index) __attribute__((always_inline)) {
      const PartScales scales = run.blocks[index].scales[0];
      for (int row = 0; row < rows; ++row) {
        const auto* blocks = reinterpret_cast<const InputBlock*>(inputs + row * stride);
        add_to_totals<Products, kHasOffsets>(sums[row], blocks[index], 0, scales, 0,
                                             totals + row * kPanelWidth);
      }
    };
    registers.shape(rows, kBlockQuads);
    for (int index = 0; index < run.count; ++index) {
      zero_sums();
      add_across_panel<Weights::kSignedBytes>(
          inputs + index * sizeof(InputBlock), stride,
          reinterpret_cast<const std::byte*>(run.blocks[index].codes));
      prefetch.advance();
      if (index > 0) scale_sums(index - 1);
      store_sums(sums);
    }
    scale_sums(run.count - 1);
  }
}

// Adds to the product's sums.
template <typename Format>
void multiply_blocks(const PanelProduct& product) {
  using Products = typename Format::Products;
  const auto multiply = product.scaling.offsets != Offsets::kNone ? multiply_run<Products, true>
                                                                  : multiply_run<Products, false>;
  Registers registers;
  for_each_run<Format, true>(
      product, ceil_div(product.rows, kTileRows),
      [&](const auto& run, Prefetch& prefetch) { multiply(product, run, registers, prefetch); });
}

}  // namespace sluice::cpu::SLUICE_ISA::amx
