#pragma once

// Gives the product of some rows and a piece of a panel to the vector tiles or to AMX's.

#include <type_traits>

#include "backend/cpu/kernels/tiles.h"

#if defined(__AMX_TILE__)
#include "backend/cpu/kernels/amx_tiles.h"
#endif

namespace sluice::cpu::SLUICE_ISA {

// Integer sums are exact on either unit, so the faster one takes them. AMX rounds float sums in an
// order of its own, so it takes even a single row of those.
template <typename Format>
void multiply_panel(const PanelProduct& product) {
#if defined(__AMX_TILE__)
  if constexpr (std::is_same_v<Format, Bf16Format>) {
    amx::multiply_panel<Format>(product);
  } else if constexpr (std::is_same_v<Format, Int8Format>) {
    product.rows > kStreamingRows<Format> ? amx::multiply_panel<Format>(product)
                                          : multiply_in_vectors<Format>(product);
  } else {
    multiply_in_vectors<Format>(product);
  }
#else
  multiply_in_vectors<Format>(product);
#endif
}

}  // namespace sluice::cpu::SLUICE_ISA
