#pragma once

// The innermost K-steps for FP8 weights. A K-step is eight inputs, and a block is four K-steps.

#include <algorithm>
#include <utility>

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

// A panel is [pairs of inputs, outputs, 2]. Inputs are encoded as for BF16.
struct Fp8Format {
  using Sum = Floats;
  static constexpr int kPairs = 4;
  static constexpr int kGroup = 2 * kPairs;
  static constexpr int kInputBytes = kPairs * Bf16Format::kInputBytes;
  static constexpr int kPairBytes = 2 * kLanes;
  static constexpr int kWeightBytes = kPairs * kPairBytes;
  static constexpr int kMaxRows = std::min(kFloatTileRows, 5);
  static constexpr int kWideRows = std::min(kFloatWideRows, 5);
  static constexpr float kFactor = kHasBf16Dot ? 1 : 256;

  // The dot product takes subnormals as zero, so FP8's are looked up in their normal form.
  static SLUICE_INLINE Words to_bf16_pairs(const std::byte* codes) {
    static constexpr int16_t kSubnormals[32] = {0,      0x3B00, 0x3B80, 0x3BC0,
                                                0x3C00, 0x3C20, 0x3C40, 0x3C60};
#if defined(__AVX512BW__)
    const auto wide = bits_as<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(codes)));
    const auto small = bits_as<Shorts>(
        _mm512_permutexvar_epi16(bits_as<__m512i>(wide), load<__m512i>(kSubnormals)));
#else
    int16_t lanes[2][2 * kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < 2 * kLanes; ++i) {
      lanes[0][i] = static_cast<int16_t>((std::to_integer<int>(codes[i]) ^ 0x80) - 0x80);
      lanes[1][i] = kSubnormals[lanes[0][i] & 31];
    }
    const auto wide = load<Shorts>(lanes[0]);
    const auto small = load<Shorts>(lanes[1]);
#endif
    const Shorts magnitude = wide & 0x7F;
    const Shorts normal = (magnitude << 4) + ((127 - 7) << 7);
#if defined(__AVX512BW__)
    const Shorts bits = magnitude < 8 ? small : normal;
#else
    const Shorts is_small = (magnitude - 8) >> 15;
    const Shorts bits = (small & is_small) | (normal & ~is_small);
#endif
    return bits_as<Words>(bits | (wide & int16_t{-0x8000}));
  }

  // A block of a whole panel as AMX takes it.
  static SLUICE_INLINE void expand_block(const std::byte* weights, Words* out) {
    SLUICE_UNROLL
    for (int i = 0; i < kBlockSteps * kPairs * kPanelVectors; ++i)
      out[i] = to_bf16_pairs(weights + i * kPairBytes);
  }

  template <int kFirst, size_t... kLane>
  static SLUICE_INLINE Halves lanes_from(UnsignedShorts both, std::index_sequence<kLane...>) {
    return __builtin_shufflevector(both, both, (kFirst + kLane)...);
  }

  // The high bytes of two vectors of outputs. As F16, they keep their subnormals.
  static SLUICE_INLINE void to_floats(UnsignedShorts pairs, Floats* two) {
    const auto halves = bits_as<UnsignedShorts>(bits_as<Shorts>(pairs) >> 1) & 0xBF80;
    two[0] = from_f16(lanes_from<0>(halves, std::make_index_sequence<kLanes>()));
    two[1] = from_f16(lanes_from<kLanes>(halves, std::make_index_sequence<kLanes>()));
  }

  template <int R, int V>
  static SLUICE_INLINE void add_pair(Sum (&sums)[R][V], const std::byte* weights,
                                     const RowPointers<R>& inputs, size_t at) {
    if constexpr (kHasBf16Dot) {
      Words vectors[V];
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v) vectors[v] = to_bf16_pairs(weights + v * kPairBytes);
      add_dot_products(sums, vectors, inputs, at, dot_bf16_pairs);
    } else {
      SLUICE_UNROLL
      for (int second = 0; second < 2; ++second) {
        Floats vectors[V];
        SLUICE_UNROLL
        for (int v = 0; v < V; v += 2) {
          const auto pairs = load<UnsignedShorts>(opaque(weights) + v * kPairBytes);
          to_floats(second != 0 ? pairs : pairs << 8, vectors + v);
        }
        add_outer_product(sums, inputs, at + 4 * second, [&](int v) { return vectors[v]; });
      }
    }
  }

  template <int R, int V>
  static SLUICE_INLINE void add_block(Sum (&sums)[R][V], const std::byte* weights,
                                      const RowPointers<R>& inputs, size_t at) {
    SLUICE_UNROLL_IF_TUNED
    for (int pair = 0; pair < kBlockSteps * kPairs; ++pair) {
      add_pair(sums, weights + pair * kPanelVectors * kPairBytes, inputs,
               at + pair * Bf16Format::kInputBytes);
    }
  }
};

}  // namespace sluice::cpu::SLUICE_ISA
