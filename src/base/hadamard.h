#pragma once

#include <algorithm>

namespace sluice {

inline constexpr int kLargestRotation = 128;

// The block that suits rows of this width: 128, 64 or 32, or 0 if none of those divides it.
constexpr int rotation_block(int cols) {
  return cols % 32 != 0 ? 0 : std::min(cols & -cols, kLargestRotation);
}

// Multiplies each `block` values by Sylvester's Hadamard matrix over the root of `block`. That is
// its own inverse and keeps dot products, but spreads an outlier over its block. `out` may be
// `row`.
void rotate_blocks(const float* row, int cols, int block, float* out);

}  // namespace sluice
