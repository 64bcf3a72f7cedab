#pragma once

#include "backend/cuda/kernels/limits.h"
#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

// Rectangles of an activation, each in memory of its own with padded rows.
struct Pieces {
  struct Source {
    const void* data = nullptr;
    int first_row = 0;  // in the result, and negative if its first rows are not wanted
    int end_row = 0;
    int first_col = 0;
    int cols = 0;
  };

  int count = 0;
  Source sources[kMaxCudaRanks];
};

// Each copies what the pieces have of the first `rows` to its place. They have the result's type.
void place_pieces(const Gpu& gpu, const Pieces& pieces, int rows, Rows<float> out);
void place_pieces(const Gpu& gpu, const Pieces& pieces, int rows, Rows<Bf16> out);
// From BF16 pieces that leave no gap.
void place_pieces(const Gpu& gpu, const Pieces& pieces, int rows, const EncodedRows& out);

}  // namespace sluice::cuda
