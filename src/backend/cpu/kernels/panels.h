#pragma once

// Gives the product of some rows and a piece of a panel to the vector tiles or to AMX's.

#include <type_traits>

#include "backend/cpu/kernels/tiles.h"

#if defined(__AMX_TILE__)
#include "backend/cpu/kernels/amx_scaled.h"
#endif

namespace sluice::cpu::SLUICE_ISA {

// Integer sums are exact on either unit, so the faster one takes them. AMX rounds float sums in an
// order of its own, so it must take even a single row of those.
template <typename Format>
constexpr bool runs_on_amx(int rows) {
  if (!kHasAmx) return false;
  if (std::is_same_v<typename Format::Sum, Words>)
    return rows > (Scaled<Format> ? 2 * Format::kMaxRows : kStreamingRows<Format>);
  return std::is_same_v<Format, Bf16Format> || std::is_same_v<Format, Fp8Format>;
}

template <typename Format>
void multiply_panel(const PanelProduct& product) {
#if defined(__AMX_TILE__)
  if constexpr (runs_on_amx<Format>(kMaxGemmRows)) {
    if (runs_on_amx<Format>(product.rows)) return amx::multiply_panel<Format>(product);
  }
#endif
  if constexpr (!runs_on_amx<Format>(1)) multiply_in_vectors<Format>(product);
}

}  // namespace sluice::cpu::SLUICE_ISA
