#include "base/int4.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "base/vectors.h"

namespace sluice {
namespace {

using EightInts = int32_t __attribute__((vector_size(32)));
using Int4Group = float[kScaleBlock];

// The least scale that clips nothing. Magnitudes order like their bits, with NaN on top.
inline __attribute__((always_inline)) float unclipped_scale(const Int4Group& values) {
  EightInts peaks{};
  for (int i = 0; i < kScaleBlock; i += 8) {
    EightFloats v;
    std::memcpy(&v, values + i, sizeof(v));
    const EightFloats needed = v < 0 ? v * (1.0F / 8) : v * (1.0F / 7);
    const EightInts bits = __builtin_bit_cast(EightInts, needed) & 0x7FFFFFFF;
    peaks = peaks > bits ? peaks : bits;
  }
  int32_t peak = 0;
  for (int lane = 0; lane < 8; ++lane) peak = std::max(peak, int32_t{peaks[lane]});
  return std::bit_cast<float>(peak);
}

// Each lane tries one scale. Clipping by more than these never pays in a group of 32.
inline __attribute__((always_inline)) float best_scale(const Int4Group& values, float unclipped) {
  const EightFloats tried =
      unclipped * EightFloats{1.06F, 1.03F, 1, 0.97F, 0.94F, 0.91F, 0.88F, 0.85F};
  const EightInts in_bf16 = (__builtin_bit_cast(EightInts, tried) + 0x8000) & ~0xFFFF;
  const auto scales = __builtin_bit_cast(EightFloats, in_bf16);
  const EightFloats multipliers = 1 / scales;
  const EightInts lowest = EightInts{} + std::bit_cast<int32_t>(kRoundingShift - 8);
  const EightInts highest = lowest + 15;

  EightFloats squares[2] = {};
#pragma GCC unroll 32
  for (int i = 0; i < kScaleBlock; ++i) {
    const EightFloats steps = values[i] * multipliers;
    auto code = __builtin_bit_cast(EightInts, steps + kRoundingShift);
    code = code < lowest ? lowest : code;
    code = code > highest ? highest : code;
    const EightFloats error = steps - (__builtin_bit_cast(EightFloats, code) - kRoundingShift);
    squares[i % 2] += error * error;
  }
  const EightFloats ratios = scales / unclipped;
  const EightFloats errors = (squares[0] + squares[1]) * ratios * ratios;
  // The lane rides in the last bits, so that one minimum finds it with no branch.
  const EightInts ranked =
      (__builtin_bit_cast(EightInts, errors) & ~7) | EightInts{0, 1, 2, 3, 4, 5, 6, 7};
  int32_t best = INT32_MAX;
  for (int lane = 0; lane < 8; ++lane) best = std::min(best, int32_t{ranked[lane]});
  return scales[best & 7];
}

// Returns the scale, which is NaN if a value is not finite.
inline __attribute__((always_inline)) float quantize_group(const Int4Group& values,
                                                           uint8_t* codes) {
  const float unclipped = unclipped_scale(values);
  if (!std::isfinite(unclipped)) return NAN;
  // Other readers divide by a scale, so even that of zeros is positive.
  const float scale = unclipped < kSmallestInt8Peak ? 1 : best_scale(values, unclipped);
  const float multiplier = 1 / scale;
  uint8_t nibbles[kScaleBlock];
  for (int i = 0; i < kScaleBlock; ++i) {
    const int32_t code = std::bit_cast<int32_t>(values[i] * multiplier + kRoundingShift) -
                         std::bit_cast<int32_t>(kRoundingShift - 8);
    nibbles[i] = static_cast<uint8_t>(std::min(std::max(code, 0), 15));
  }
  for (int i = 0; i < kScaleBlock / 2; ++i) codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
  return scale;
}

}  // namespace

SLUICE_ALSO_FOR_AVX2 bool quantize_int4(const float* row, int cols, uint8_t* codes, float* scales) {
  for (int first = 0; first < cols; first += kScaleBlock, ++scales) {
    const int count = cols - first;
    Int4Group values;
    uint8_t packed[kScaleBlock / 2];
    if (count >= kScaleBlock) {
      std::memcpy(values, row + first, sizeof(values));
    } else {
      std::fill(std::copy_n(row + first, count, values), std::end(values), 0);
    }
    *scales = quantize_group(values, count >= kScaleBlock ? codes + first / 2 : packed);
    if (std::isnan(*scales)) return false;
    if (count < kScaleBlock) std::copy_n(packed, (count + 1) / 2, codes + first / 2);
  }
  return true;
}

}  // namespace sluice
