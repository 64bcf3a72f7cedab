#include "base/hadamard.h"

#include <cmath>
#include <cstring>

#include "base/vectors.h"

namespace sluice {
namespace {

template <int kBlock>
inline __attribute__((always_inline)) void rotate_each(const float* row, int cols, float* out) {
  constexpr int kVectors = kBlock / 8;
  const float norm = 1 / std::sqrt(float{kBlock});
  for (int first = 0; first < cols; first += kBlock) {
    EightFloats block[kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      EightFloats v;
      std::memcpy(&v, row + first + 8 * i, sizeof(v));
      v *= norm;
      v = __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6) +
          v * EightFloats{1, -1, 1, -1, 1, -1, 1, -1};
      v = __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5) +
          v * EightFloats{1, 1, -1, -1, 1, 1, -1, -1};
      block[i] = __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3) +
                 v * EightFloats{1, 1, 1, 1, -1, -1, -1, -1};
    }
#pragma GCC unroll 4
    for (int apart = 1; apart < kVectors; apart *= 2) {
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        if ((i & apart) != 0) continue;
        const EightFloats sum = block[i] + block[i | apart];
        block[i | apart] = block[i] - block[i | apart];
        block[i] = sum;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      const EightFloats v = block[i];
      std::memcpy(out + first + 8 * i, &v, sizeof(v));
    }
  }
}

}  // namespace

SLUICE_ALSO_FOR_AVX2 void rotate_blocks(const float* row, int cols, int block, float* out) {
  if (block == 128) return rotate_each<128>(row, cols, out);
  if (block == 64) return rotate_each<64>(row, cols, out);
  rotate_each<32>(row, cols, out);
}

}  // namespace sluice
