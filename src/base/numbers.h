#pragma once

#include <bit>
#include <cstdint>

namespace sluice {

template <typename T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest even. A NaN stays a NaN.
inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return static_cast<uint16_t>(is_nan ? 0x7FC0 : rounded >> 16);
}

inline float round_to_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }

inline float f16_to_float(uint16_t bits) {
  // Placed in a float's fields, the exponent is 112 too small; that holds for subnormals too.
  const uint32_t magnitude = (bits & 0x7FFFU) << 13;
  const bool finite = (bits & 0x7C00) != 0x7C00;
  const uint32_t widened = finite
                               ? std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F)
                               : magnitude | 0x7F800000;
  return std::bit_cast<float>(widened | (bits & 0x8000U) << 16);
}

// For finite values within F16's range.
inline uint16_t truncate_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value * 0x1p-112F);
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF));
}

// Adding this to a float under 2^22 rounds it to the nearest even integer, held in the low bits.
inline constexpr float kRoundingShift = 0x1.8p23F;

// SplitMix64's finaliser: consecutive inputs give independent-looking outputs.
inline uint64_t mix_bits(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

}  // namespace sluice
