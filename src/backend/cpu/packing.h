#pragma once

#include <span>
#include <vector>

#include "backend/cpu/context.h"

namespace sluice::cpu {

// The inputs in a split, unless a matrix is given another number. It must not depend on the
// threads, nor on the outputs, which ranks divide.
inline constexpr int kSplitCols = 2048;
// Gives a matrix splits of at least `cols` inputs.
void split_sums(PackedMatrix& matrix, int cols);

// Reads the weights, a few panels at a time on every thread, into matrices that lie one after
// another.
std::vector<PackedMatrix> pack(Context& context, std::span<const Weight> weights);

// The same in two steps. A matrix takes any weight of the shape and format that it was made for.
std::vector<PackedMatrix> allocate_matrices(Context& context, std::span<const Weight> weights);
struct Packing {
  const Weight* weight;
  const PackedMatrix* matrix;
};
void pack_into(Context& context, std::span<const Packing> packings);

// One row of a packed matrix, dequantised, not rotated, and times `scale`.
void unpack_row(const Kernels& kernels, const PackedMatrix& matrix, int row, float scale,
                float* out);

}  // namespace sluice::cpu
