#pragma once

// The innermost K-steps for FP8 weights. A K-step is eight inputs, and a block is four K-steps.

#include <algorithm>
#include <type_traits>

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

// A panel is [pairs of inputs, outputs, 2]. Inputs are encoded as for BF16.
struct Fp8Format {
  using Sum = Floats;
  using Expanded = std::conditional_t<kHasBf16Dot, Bf16Format, F32Format>;
  static constexpr int kPairs = 4;
  static constexpr int kBlockPairs = kBlockSteps * kPairs;
  static constexpr int kGroup = 2 * kPairs;
  static constexpr int kInputBytes = kPairs * Bf16Format::kInputBytes;
  static constexpr int kPairBytes = 2 * kLanes;
  static constexpr int kWeightBytes = kPairs * kPairBytes;
  static constexpr int kMaxRows = kHas32Registers ? 5 : 4;
  static constexpr int kWideRows = std::min(kFloatWideRows, 5);
  // For more rows it pays to expand the weights once.
  static constexpr int kMaxPackedRows = (kHasBf16Dot ? 1 : 2) * kMaxRows;
  static constexpr float kFactor = 256;
  // Zen 3 converts F16 twice as fast from memory as from a register, once the store has landed.
  static constexpr int kPairsAhead = kLanes == 8 ? 4 : 0;

  // Moves the fields to BF16's places, and sets the exponent's upper bits. The dot product takes
  // subnormals as zero, so FP8's have the bits flipped that make them normal instead.
  static SLUICE_INLINE Words to_bf16_pairs(const std::byte* codes) {
    constexpr int16_t kRebias = (127 - 15) << 7;
    constexpr int16_t kExponentBits = 0x78;
    static constexpr int16_t kToNormal[32] = {0,      0x3710, 0x37A0, 0x37F0,
                                              0x3840, 0x3870, 0x3820, 0x3810};
#if defined(__AVX512BW__)
    const __m512i lanes = _mm512_cvtepi8_epi16(load<__m256i>(codes));
    const __mmask32 is_small = _mm512_testn_epi16_mask(lanes, _mm512_set1_epi16(kExponentBits));
    const auto wide = bits_as<UnsignedShorts>(lanes);
    const auto flips = bits_as<UnsignedShorts>(_mm512_mask_permutexvar_epi16(
        _mm512_set1_epi16(kRebias), is_small, lanes, load<__m512i>(kToNormal)));
#else
    int16_t lanes[2][2 * kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < 2 * kLanes; ++i) {
      lanes[0][i] = static_cast<int16_t>((std::to_integer<int>(codes[i]) ^ 0x80) - 0x80);
      lanes[1][i] = (lanes[0][i] & kExponentBits) == 0 ? kToNormal[lanes[0][i] & 31] : kRebias;
    }
    const auto wide = load<UnsignedShorts>(lanes[0]);
    const auto flips = load<UnsignedShorts>(lanes[1]);
#endif
    return bits_as<Words>((wide << 4 & 0x87F0) ^ flips);
  }

  // A pair of inputs' weights as F16, in which they keep their subnormals.
  template <int V>
  static SLUICE_INLINE void expand_pair(const std::byte* weights, Halves (&halves)[2][V]) {
    SLUICE_UNROLL
    for (int v = 0; v < V; v += 2) {
      const auto pairs = load<UnsignedShorts>(weights + v * kPairBytes);
      store(bits_as<UnsignedShorts>(bits_as<Shorts>(pairs << 8) >> 1) & 0xBF80, &halves[0][v]);
      store(bits_as<UnsignedShorts>(bits_as<Shorts>(pairs) >> 1) & 0xBF80, &halves[1][v]);
    }
    if constexpr (kPairsAhead > 0) asm("" : "+m"(halves));
  }

  // A block of a whole panel as weights of the format `Expanded`.
  static SLUICE_INLINE void expand_block(const std::byte* weights, Words* out) {
    if constexpr (kHasBf16Dot) {
      SLUICE_UNROLL
      for (int i = 0; i < kBlockPairs * kPanelVectors; ++i)
        out[i] = to_bf16_pairs(weights + i * kPairBytes);
    } else {
      Halves halves[kBlockPairs][2][kPanelVectors];
      for (int pair = 0; pair < kBlockPairs; ++pair)
        expand_pair(weights + pair * kPanelVectors * kPairBytes, halves[pair]);
      for (const auto& pair : halves) {
        for (const auto& input : pair) {
          SLUICE_UNROLL
          for (const Halves& vector : input) *out++ = bits_as<Words>(from_f16(vector));
        }
      }
    }
  }

  // Calls `on_pair(index)` as it goes.
  template <int R, int V, typename OnPair>
  static SLUICE_INLINE void add_block(Sum (&sums)[R][V], const std::byte* weights,
                                      const RowPointers<R>& inputs, size_t at, OnPair on_pair) {
    const auto pair_at = [&](int pair) { return weights + pair * kPanelVectors * kPairBytes; };
    [[maybe_unused]] Halves halves[kBlockPairs][2][V];
    SLUICE_UNROLL
    for (int pair = 0; pair < kPairsAhead; ++pair) expand_pair(pair_at(pair), halves[pair]);
    SLUICE_UNROLL_IF_TUNED
    for (int pair = 0; pair < kBlockPairs; ++pair, at += Bf16Format::kInputBytes) {
      on_pair(pair);
      if constexpr (kHasBf16Dot) {
        Words vectors[V];
        SLUICE_UNROLL
        for (int v = 0; v < V; ++v) vectors[v] = to_bf16_pairs(pair_at(pair) + v * kPairBytes);
        add_dot_products(sums, vectors, inputs, at, dot_bf16_pairs);
      } else {
        if (pair + kPairsAhead < kBlockPairs)
          expand_pair(pair_at(pair + kPairsAhead), halves[pair + kPairsAhead]);
        SLUICE_UNROLL
        for (int second = 0; second < 2; ++second) {
          add_outer_product(sums, inputs, at + 4 * second,
                            [&](int v) { return from_f16(halves[pair][second][v]); });
        }
      }
    }
  }
};

}  // namespace sluice::cpu::SLUICE_ISA
