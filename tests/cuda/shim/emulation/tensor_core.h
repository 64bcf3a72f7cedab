#pragma once

// The arithmetic of mma and wgmma, and the register layouts that they share. In bytes, the layouts
// are the same for halves (K = 16) and for signed bytes (K = 32).

#include <array>
#include <cstdint>

#include "base/dtype.h"
#include "emulation/collectives.h"

namespace sluice::emulation {

// All of K for one row of A or one column of B.
using OperandRow = std::array<uint32_t, 8>;
using WarpRows = std::array<OperandRow, 16>;

// Lane 4g + t holds word t of rows g and g + 8, and then their word t + 4.
inline void place_a_fragment(int lane, const uint32_t* fragment, WarpRows& a) {
  for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = fragment[i];
}

// Adds A B to the sums of a warp: floats for halves, integers for bytes. Of each eight
// columns, lane 4g + t holds columns 2t and 2t + 1 of row g, and then those of row g + 8.
void multiply_add(DType type, const WarpRows& a, const OperandRow* b, int columns,
                  const std::array<void*, kWarpSize>& lane_sums);

}  // namespace sluice::emulation
