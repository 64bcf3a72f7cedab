#pragma once

// A small vector layer over the compiler's vector extensions. The build defines SLUICE_ISA, the
// namespace of this copy of the kernels, and SLUICE_LANES, its floats per vector.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "base/numbers.h"

#define SLUICE_INLINE inline __attribute__((always_inline))
#define SLUICE_UNROLL _Pragma("GCC unroll 16")
// Unrolls the outer loops of a tile only where it pays for the time to compile them.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#define SLUICE_UNROLL_IF_TUNED _Pragma("GCC unroll 16")
#else
#define SLUICE_UNROLL_IF_TUNED _Pragma("GCC unroll 1")
#endif

// 256-bit vectors with no dot product of bytes, which INT8 and 4-bit tiles have to work round.
#if defined(__AVX2__) && SLUICE_LANES == 8 && !defined(__AVXVNNI__)
#define SLUICE_PLAIN_AVX2
#endif

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kLanes = SLUICE_LANES;
#if defined(__aarch64__)
inline constexpr bool kHas32Registers = true;
#else
inline constexpr bool kHas32Registers = kLanes == 16;
#endif
#if defined(__AMX_TILE__)
inline constexpr bool kHasAmx = true;
#else
inline constexpr bool kHasAmx = false;
#endif
inline constexpr int kAmxTileRows = 16;
inline constexpr int kVectorBytes = 4 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <typename To, typename From>
SLUICE_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Vector = Floats>
SLUICE_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <typename Vector>
SLUICE_INLINE void store(Vector vector, void* to) {
  std::memcpy(to, &vector, sizeof(vector));
}

// The first `count` lanes, or all of them if it is more; the others are zero.
template <typename Vector = Floats>
SLUICE_INLINE Vector load(const void* from, int count) {
  if (count >= kLanes) [[likely]]
    return load<Vector>(from);
  Vector vector{};
  if (count > 0) std::memcpy(&vector, from, count * sizeof(vector[0]));
  return vector;
}

template <typename Vector>
SLUICE_INLINE void store(Vector vector, void* to, int count) {
  if (count >= kLanes) [[likely]]
    return store(vector, to);
  const Vector tail = vector;  // only this copy has to be in memory
  if (count > 0) std::memcpy(to, &tail, count * sizeof(vector[0]));
}

SLUICE_INLINE Floats splat(float value) { return value - Floats{}; }
SLUICE_INLINE Words splat_word(const void* from) { return load<uint32_t>(from) + Words{}; }

// Makes the compiler hold a vector in a register here, and forget what it knew of its value. That
// costs nothing, and stops it from reordering a tile's arithmetic until the registers overflow.
template <typename Vector>
SLUICE_INLINE void pin(Vector& vector) {
#if defined(__AVX512F__) || (defined(__AVX2__) && SLUICE_LANES == 8) || \
    (defined(__SSE2__) && SLUICE_LANES == 4)
  asm volatile("" : "+v"(vector));
#elif defined(__aarch64__) && SLUICE_LANES == 4
  asm volatile("" : "+w"(vector));
#else
  asm volatile("" : "+m"(vector));
#endif
}

// True in the first `count` lanes.
SLUICE_INLINE Ints first_lanes(int count) {
  constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices) < count;
}

// The kernels are built without contraction, so this is the only place that fuses.
SLUICE_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && SLUICE_LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// A NaN in `b` survives.
template <typename Vector>
SLUICE_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <int kApart, typename Vector, int... kIndices>
SLUICE_INLINE Vector swap_lanes(Vector vector, std::integer_sequence<int, kIndices...>) {
  return __builtin_shufflevector(vector, vector, (kIndices ^ kApart)...);
}

// Folds the upper half of the lanes onto the lower half until one is left.
template <int kHalf = kLanes / 2, typename Vector, typename Fold>
SLUICE_INLINE auto fold_lanes(Vector vector, Fold fold) {
  vector = fold(vector, swap_lanes<kHalf>(vector, std::make_integer_sequence<int, kLanes>()));
  if constexpr (kHalf > 1) return fold_lanes<kHalf / 2>(vector, fold);
  return +vector[0];
}

template <typename Vector>
SLUICE_INLINE auto sum_lanes(Vector vector) {
  return fold_lanes(vector, [](auto a, auto b) { return a + b; });
}

template <typename Vector>
SLUICE_INLINE auto max_lane(Vector vector) {
  return fold_lanes(vector, [](auto a, auto b) { return max(a, b); });
}

// Within two units in the last place. Zero below -87, so never subnormal; e^88 above 88. Each step
// waits for the one before, so `N` vectors take every step together.
template <int N>
SLUICE_INLINE void exp_together(Floats* x) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0.693359375F;
  constexpr float kLn2Low = -2.12194440e-4F;
  Floats shifted[N];
  Floats r[N];
  Floats series[N];
  SLUICE_UNROLL
  for (int n = 0; n < N; ++n) {
    const Floats capped = x[n] > 88.0F ? splat(88) : x[n];
    shifted[n] = mul_add(capped, splat(kLog2E), splat(kRoundingShift));
    const Floats power = shifted[n] - kRoundingShift;
    r[n] = mul_add(power, splat(-kLn2Low), mul_add(power, splat(-kLn2High), capped));
    series[n] = splat(1.0F / 5040);
  }
  SLUICE_UNROLL
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    SLUICE_UNROLL
    for (int n = 0; n < N; ++n) {
      series[n] = mul_add(series[n], r[n], splat(coefficient));
      if constexpr (N > 1) pin(series[n]);
    }
  }
  SLUICE_UNROLL
  for (int n = 0; n < N; ++n) {
    const auto two_to_power = bits_as<Floats>((bits_as<Words>(shifted[n]) + 127) << 23);
    x[n] = x[n] < -87.0F ? Floats{} : series[n] * two_to_power;
  }
}

SLUICE_INLINE Floats exp(Floats x) {
  exp_together<1>(&x);
  return x;
}

template <int N>
SLUICE_INLINE void exp_in_place(Floats (&x)[N]) {
  constexpr int kTogether = kHas32Registers ? 4 : 2;
  static_assert(N % kTogether == 0);
  SLUICE_UNROLL
  for (int first = 0; first < N; first += kTogether) exp_together<kTogether>(x + first);
}

SLUICE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }
SLUICE_INLINE Floats silu(Floats x) { return x / (1.0F + exp(-x)); }

template <int N>
SLUICE_INLINE void silu_in_place(Floats (&x)[N]) {
  Floats powers[N];
  SLUICE_UNROLL
  for (int n = 0; n < N; ++n) powers[n] = -x[n];
  exp_in_place(powers);
  SLUICE_UNROLL
  for (int n = 0; n < N; ++n) x[n] /= 1.0F + powers[n];
}

// log(1 + e^x), as max(x, 0) + 2 atanh(r), where r is at most a third.
SLUICE_INLINE Floats softplus(Floats x) {
  const Floats small = exp(-max(x, -x));
  const Floats r = small / (2.0F + small);
  Floats series{};
  SLUICE_UNROLL
  for (int power = 15; power > 0; power -= 2)
    series = mul_add(series, r * r, splat(2.0F / static_cast<float>(power)));
  return mul_add(series, r, max(Floats{}, x));
}

// To nearest even. A NaN stays a NaN.
SLUICE_INLINE Floats rounded_to_bf16(Floats x) {
  const auto bits = bits_as<Words>(x);
  const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  const Ints is_nan = bits_as<Ints>(bits & 0x7FFFFFFF) > 0x7F800000;
  return bits_as<Floats>(is_nan ? 0x7FC00000 + Words{} : rounded);
}

SLUICE_INLINE Halves to_bf16(Floats x) {
  return __builtin_convertvector(bits_as<Words>(rounded_to_bf16(x)) >> 16, Halves);
}

// The same, except that a subnormal may become zero.
SLUICE_INLINE Halves to_bf16_quickly(Floats x) {
#if defined(__AVX512BF16__)
  return bits_as<Halves>(_mm512_cvtneps_pbh(x));
#else
  return to_bf16(x);
#endif
}

SLUICE_INLINE Floats from_bf16(Halves x) {
#if defined(__AVX512F__)
  return bits_as<Floats>(bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(x)))
                         << 16);
#elif defined(__AVX2__)
  return bits_as<Floats>(bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x))) << 16);
#else
  return bits_as<Floats>(__builtin_convertvector(x, Words) << 16);
#endif
}

SLUICE_INLINE Floats from_f16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bits_as<__m128i>(x));
#elif defined(__aarch64__) && SLUICE_LANES == 4
  return vcvt_f32_f16(bits_as<float16x4_t>(x));
#else
  Floats floats{};
  for (int i = 0; i < kLanes; ++i) floats[i] = f16_to_float(x[i]);
  return floats;
#endif
}

SLUICE_INLINE Ints widen(Bytes x) {
#if defined(__AVX512F__)
  return bits_as<Ints>(_mm512_maskz_cvtepi8_epi32(0xFFFF, bits_as<__m128i>(x)));
#elif defined(__AVX2__)
  return bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(x))));
#else
  return __builtin_convertvector(x, Ints);
#endif
}

SLUICE_INLINE Floats from_int8(Bytes x) { return __builtin_convertvector(widen(x), Floats); }

// An E4M3 over 256 has the same fields as an F16, subnormals included.
SLUICE_INLINE Floats from_e4m3(Bytes x) {
  return from_f16(__builtin_convertvector(x, Halves) << 7 & 0xBF80) * 256;
}

SLUICE_INLINE float sum_of_squares(const float* row, int cols) {
  Floats even{};
  Floats odd{};
  for (int i = 0; i < cols; i += 2 * kLanes) {
    const Floats first = load(row + i, cols - i);
    const Floats second = load(row + i + kLanes, cols - i - kLanes);
    even = mul_add(first, first, even);
    odd = mul_add(second, second, odd);
  }
  return sum_lanes(even + odd);
}

}  // namespace sluice::cpu::SLUICE_ISA
