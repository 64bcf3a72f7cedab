#pragma once

// Gives the product of some rows and a piece of a panel to the vector tiles or to AMX's.

#include <type_traits>

#include "backend/cpu/kernels/block_tiles.h"
#include "backend/cpu/kernels/fp8_tiles.h"

#if defined(__AMX_TILE__)
#include "backend/cpu/kernels/amx_blocks.h"
#include "backend/cpu/kernels/amx_fp8.h"
#endif

namespace sluice::cpu::SLUICE_ISA {

// Integer sums are exact on either unit, so the faster one takes them: half a block is too short
// for AMX to gain. It rounds float sums in an order of its own, so it must take even a single row
// of those.
template <typename Format>
constexpr bool runs_on_amx(int rows) {
  if constexpr (TakesBlocks<Format>) {
    return kHasAmx && Format::Products::kParts == 1 && rows > 2 * Format::kMaxRows;
  }
  if (std::is_same_v<Format, Int8Format>) return kHasAmx && rows > kStreamingRows<Format>;
  return kHasAmx && (std::is_same_v<Format, Bf16Format> || std::is_same_v<Format, Fp8Format>);
}

template <typename Format>
void multiply_panel(const PanelProduct& product) {
#if defined(__AMX_TILE__)
  if constexpr (std::is_same_v<Format, Fp8Format>) {
    return amx::Fp8Product(product).multiply();
  } else if constexpr (runs_on_amx<Format>(kMaxGemmRows)) {
    if (runs_on_amx<Format>(product.rows)) return amx::multiply_panel<Format>(product);
  }
#endif
  if constexpr (!runs_on_amx<Format>(1)) {
    if constexpr (std::is_same_v<Format, Fp8Format>) {
      if (product.rows > Format::kMaxPackedRows) return multiply_expanded_fp8(product);
    }
    multiply_in_vectors<Format>(product, block_bytes<Format>(product.scaling));
  }
}

template <TakesBlocks Format>
void multiply_panel(const PanelProduct& product) {
  if (!product.accumulate) std::fill_n(product.sums, product.rows * kPanelWidth, 0);
#if defined(__AMX_TILE__)
  if constexpr (runs_on_amx<Format>(kMaxGemmRows)) {
    if (runs_on_amx<Format>(product.rows)) return amx::multiply_blocks<Format>(product);
  }
#endif
  multiply_blocks<Format>(product);
}

}  // namespace sluice::cpu::SLUICE_ISA
