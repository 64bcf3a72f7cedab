#pragma once

#include <array>
#include <cstdint>

#include "base/dtype.h"
#include "base/numbers.h"

namespace sluice {

// Beside 8-bit weights the inputs' rounding is the larger error, so their blocks have a zero point.
// The range from the least value to the greatest, widened to include 0, is twice this many steps.
// Then 0 is exact, and no code passes 127.
inline constexpr float kAsymmetricReach = 126.5F;

enum class ScaleType { kF32, kBf16, kF16, kE8m0, kE4m3, kInt8 };

constexpr int scale_bytes(ScaleType type) {
  return type == ScaleType::kF32 ? 4 : type >= ScaleType::kE8m0 ? 1 : 2;
}

// Groups are multiples of this. It is also how many inputs share an INT8 scale where a matrix does
// not take whole INT8 rows.
inline constexpr int kScaleBlock = 32;

enum class Offsets {
  kNone,        // code * scale
  kZeroPoints,  // (code - zero point) * scale, with no subgroups
  kMins,        // (code + `code_offset`) * scale - min
};

using Codebook = std::array<int8_t, 16>;

// How the codes along each row of a quantised matrix become weights.
//
// A group has a scale, followed by its zero point or min if it has one. If it is cut into
// subgroups, each of those adds a multiplier for the scale, and one for the min. A row's "scales"
// are all these numbers, in that order.
struct Scaling {
  static constexpr int kMaxPerGroup = 34;

  int group = 0;                     // consecutive columns; 0 is the whole row, with only a scale
  ScaleType type = ScaleType::kF32;  // holds each scale and min exactly
  Offsets offsets = Offsets::kNone;
  int subgroup = 0;                      // 0, 16 or 32
  ScaleType subtype = ScaleType::kInt8;  // of the multipliers, which may also be kE4m3
  const Codebook* codebook = nullptr;    // of DType::kLut4

  constexpr int per_subgroup() const { return offsets == Offsets::kNone ? 1 : 2; }
  constexpr int per_group() const {
    return per_subgroup() * (1 + (subgroup > 0 ? group / subgroup : 0));
  }
  constexpr int per_row(int cols) const {
    return group == 0 ? 1 : ceil_div(cols, group) * per_group();
  }

  // Of number `index` of a group.
  constexpr ScaleType type_at(int index) const {
    if (index == 1 && offsets == Offsets::kZeroPoints) return ScaleType::kInt8;
    return index < per_subgroup() ? type : subtype;
  }
  constexpr int bytes_per_group() const {
    const int own = offsets == Offsets::kMins ? 2 : 1;
    return own * scale_bytes(type) + per_group() - own;
  }
  constexpr int64_t bytes_per_row(int cols) const {
    return group == 0 ? 4 : int64_t{ceil_div(cols, group)} * bytes_per_group();
  }
  bool operator==(const Scaling&) const = default;
};

void decode_scales(ScaleType type, const void* stored, int64_t count, float* out);
// Truncates what the type cannot hold.
void encode_scales(ScaleType type, const float* scales, int64_t count, void* out);

// Makes weights of a row of codes, as `to_floats` gives them.
void apply_scales(DType dtype, const Scaling& scaling, const float* scales, int cols, float* row);

}  // namespace sluice
