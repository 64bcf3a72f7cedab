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

// These two keep clear of FP32's subnormals, which are very slow on some CPUs. The scales of
// quantised weights are often subnormal in F16.
inline float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t added_exponent = magnitude >= 0x7C00 ? 224 : 112;
  const uint32_t widened = magnitude < 0x400
                               ? std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                               : (magnitude << 13) + (added_exponent << 23);
  return std::bit_cast<float>(widened | (bits & 0x8000U) << 16);
}

// For finite values within F16's range.
inline uint16_t truncate_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto magnitude = std::bit_cast<float>(bits & 0x7FFFFFFF);
  const uint32_t narrowed = magnitude < 0x1p-14F ? static_cast<uint32_t>(magnitude * 0x1p24F)
                                                 : (bits - (112 << 23)) >> 13 & 0x7FFF;
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | narrowed);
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
