#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace sluice {

enum class ScaleType { kF32, kBf16, kF16, kE8m0 };

constexpr int scale_bytes(ScaleType type) {
  return type == ScaleType::kF32 ? 4 : type == ScaleType::kE8m0 ? 1 : 2;
}

// Groups are multiples of this. It is also how many inputs share an INT8 scale where a 4-bit matrix
// does not take whole INT8 rows.
inline constexpr int kScaleBlock = 32;

// How the scales of a quantised matrix lie along each of its rows.
struct Scaling {
  int group = 0;                     // consecutive columns that share one; 0 is the whole row
  ScaleType type = ScaleType::kF32;  // holds each scale exactly

  int per_row(int cols) const { return group == 0 ? 1 : ceil_div(cols, group); }
  int64_t bytes_per_row(int cols) const {
    return group == 0 ? 4 : int64_t{per_row(cols)} * scale_bytes(type);
  }
};

void decode_scales(ScaleType type, const void* stored, int64_t count, float* out);
// Truncates what the type cannot hold.
void encode_scales(ScaleType type, const float* scales, int64_t count, void* out);

}  // namespace sluice
