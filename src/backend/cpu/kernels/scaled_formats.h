#pragma once

// The innermost K-steps for FP8 and 4-bit weights, whose scales can change along a row. A K-step is
// eight inputs and a block is four K-steps. Besides what formats.h lists, each format says:
//   kSumsBlocks    whether its sums must be scaled after every block, or only after a span
//   kFactor        the power of two that its decoded codes are short of
//   kVectorStride  bytes from one vector of outputs to the next
//   start          a row's sums before a block
//   add_scaled     total + sum * scales
//   expand_block   a block of a whole panel as AMX takes it: BF16, or signed bytes

#include <algorithm>
#include <utility>

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

template <typename Format>
concept Scaled = requires {
  Format::kSumsBlocks;
};

inline constexpr int kBlockSteps = 4;

// A panel is [pairs of inputs, outputs, 2]. Inputs are encoded as for BF16.
struct Fp8Format {
  using Sum = Floats;
  static constexpr int kPairs = 4;
  static constexpr int kGroup = 2 * kPairs;
  static constexpr int kInputBytes = kPairs * Bf16Format::kInputBytes;
  static constexpr int kPairBytes = 2 * kLanes;
  static constexpr int kWeightBytes = kPairs * kPairBytes;
  static constexpr int kVectorStride = kPairBytes;
  static constexpr int kMaxRows = std::min(kFloatTileRows, 5);
  static constexpr int kWideRows = std::min(kFloatWideRows, 5);
  static constexpr bool kSumsBlocks = false;
  static constexpr float kFactor = kHasBf16Dot ? 1 : 256;

  static SLUICE_INLINE Sum start(const std::byte* /*block*/) { return Sum{}; }
  static SLUICE_INLINE Floats add_scaled(Floats total, Sum sum, Floats scales,
                                         const std::byte* /*block*/) {
    return mul_add(sum, scales, total);
  }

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

// Each makes unsigned bytes of the nibbles: the code's value as a whole number, plus kOffset.
struct Int4Codes {
  static constexpr int kOffset = 8;
  static constexpr float kFactor = 1;

  static SLUICE_INLINE Words decode(Words nibbles) { return nibbles; }
};

struct Fp4Codes {
  static constexpr int kOffset = 12;
  static constexpr float kFactor = 0.5F;

  static SLUICE_INLINE Words decode(Words nibbles) {
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
    static constexpr uint8_t kValues[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9,  8,  6,  4,  0};
#endif
#if defined(__AVX512BW__)
    const __m512i table = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(kValues));
    return bits_as<Words>(_mm512_shuffle_epi8(table, bits_as<__m512i>(nibbles)));
#elif defined(__AVX2__)
    const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kValues));
    return bits_as<Words>(_mm256_shuffle_epi8(table, bits_as<__m256i>(nibbles)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return bits_as<Words>(vqtbl1q_u8(load<uint8x16_t>(kValues), bits_as<uint8x16_t>(nibbles)));
#else
    // Bytewise, in words: codes 0 to 4 are themselves, and 5, 6 and 7 gain 1, 2 and 5.
    constexpr uint32_t kOnes = 0x01010101;
    const Words high = nibbles >> 2 & kOnes;
    const Words extra = nibbles & (high + (high << 1));
    const Words doubled = (nibbles & 7 * kOnes) + extra + (extra & extra << 1 & 2 * kOnes);
    const Words negative = nibbles >> 3 & kOnes;
    const Words negated = doubled & ((negative << 4) - negative);
    return kOffset * kOnes + doubled - (negated << 1);
#endif
  }
};

// 32 inputs to 4-bit weights.
struct NibbleInputs {
  int8_t codes[kScaleBlock];  // of each eight, the even ones and then the odd, as nibbles unpack
  uint32_t start;             // the sum that cancels the weights' offset
  float scale;
};

// A panel is [K-steps, outputs] of words. Nibbles are small enough for AVX2's byte product, and a
// block's sums for 16 bits; so without a dot product, each output has two 16-bit sums.
// With `kScalesRows`, every block of a row has the same scale, which is left for the end.
template <typename Codes, bool kScalesRows = false>
struct NibbleFormat {
  using Sum = Words;
  static constexpr int kGroup = 8;
  static constexpr int kInputBytes = sizeof(NibbleInputs) / kBlockSteps;
  static constexpr int kWeightBytes = kVectorBytes;
  static constexpr int kVectorStride = kVectorBytes;
  static constexpr int kMaxRows = kHas32Registers ? 6 : 4;
  static constexpr int kWideRows = kHas32Registers ? 2 : 1;  // the totals need registers too
  static constexpr bool kSumsBlocks = true;
  static constexpr float kFactor = Codes::kFactor;
  static constexpr bool kShortSums = !kHasByteDot;

  static SLUICE_INLINE void store_inputs(const int8_t (&codes)[kScaleBlock], float scale,
                                         NibbleInputs& out) {
    using Half = int8_t __attribute__((vector_size(16)));
    using HalfShorts = int16_t __attribute__((vector_size(16)));
    HalfShorts pair_sums{};
    SLUICE_UNROLL
    for (int i = 0; i < kScaleBlock; i += 16) {
      const auto half = load<Half>(codes + i);
      store(
          __builtin_shufflevector(half, half, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15),
          out.codes + i);
      const auto pairs = bits_as<HalfShorts>(half);
      pair_sums += (((pairs & 0xFF) ^ 0x80) - 0x80) + (pairs >> 8);
    }
    // The low 16-bit sum meets the first four inputs of each eight.
    const int low = -Codes::kOffset * (pair_sums[0] + pair_sums[1] + pair_sums[4] + pair_sums[5]);
    const int high = -Codes::kOffset * (pair_sums[2] + pair_sums[3] + pair_sums[6] + pair_sums[7]);
    out.start = kShortSums ? (low & 0xFFFF) | static_cast<uint32_t>(high) << 16 : low + high;
    out.scale = scale;
  }

  // Each K-step has two halves: its low nibbles, then its high ones.
  static SLUICE_INLINE Words decode(const std::byte* block, int half, int vector) {
    const auto nibbles = load<Words>(block + (half / 2 * kPanelVectors + vector) * kWeightBytes);
    return Codes::decode(nibbles >> half % 2 * 4 & 0x0F0F0F0F);
  }

  static SLUICE_INLINE Sum start(const std::byte* block) {
    return splat_word(block + offsetof(NibbleInputs, start));
  }

  static SLUICE_INLINE void expand_block(const std::byte* weights, Words* out) {
    using Signed = int8_t __attribute__((vector_size(kVectorBytes)));
    SLUICE_UNROLL
    for (int half = 0; half < 2 * kBlockSteps; ++half) {
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        *out++ = bits_as<Words>(bits_as<Signed>(decode(weights, half, v)) - Codes::kOffset);
    }
  }

  static SLUICE_INLINE Words dot(Words sums, Words weights, Words inputs) {
    if constexpr (!kShortSums) return dot_byte_quads(sums, weights, inputs);
#if defined(SLUICE_PLAIN_AVX2)
    const auto products = bits_as<UnsignedShorts>(
        _mm256_maddubs_epi16(bits_as<__m256i>(weights), bits_as<__m256i>(inputs)));
#else
    const auto a = bits_as<UnsignedShorts>(weights);
    const auto b = bits_as<UnsignedShorts>(inputs);
    const auto products =
        bits_as<UnsignedShorts>(bits_as<Shorts>(a & 0xFF) * (bits_as<Shorts>(b << 8) >> 8) +
                                bits_as<Shorts>(a >> 8) * (bits_as<Shorts>(b) >> 8));
#endif
    return bits_as<Words>(bits_as<UnsignedShorts>(sums) + products);
  }

  static SLUICE_INLINE Floats add_scaled(Floats total, Sum sum, Floats scales,
                                         const std::byte* block) {
    auto exact = bits_as<Ints>(sum);
#if defined(SLUICE_PLAIN_AVX2)
    exact = bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(sum), _mm256_set1_epi16(1)));
#else
    if constexpr (kShortSums) exact = (bits_as<Ints>(sum << 16) >> 16) + (exact >> 16);
#endif
    if constexpr (kScalesRows)
      return mul_add(__builtin_convertvector(exact, Floats), scales, total);
    const auto input_scale = load<float>(block + offsetof(NibbleInputs, scale));
    return mul_add(__builtin_convertvector(exact, Floats) * scales, splat(input_scale), total);
  }

  template <int R, int V>
  static SLUICE_INLINE void add_block(Sum (&sums)[R][V], const std::byte* weights,
                                      const RowPointers<R>& inputs, size_t at) {
    SLUICE_UNROLL_IF_TUNED
    for (int half = 0; half < 2 * kBlockSteps; ++half) {
      const std::byte* block = opaque(weights);
      Words vectors[V];
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v) vectors[v] = decode(block, half, v);
      add_dot_products(sums, vectors, inputs, at + 4 * half, dot);
    }
  }
};

using Int4Format = NibbleFormat<Int4Codes>;
using W4a8Format = NibbleFormat<Int4Codes, true>;
using Fp4Format = NibbleFormat<Fp4Codes>;

}  // namespace sluice::cpu::SLUICE_ISA
