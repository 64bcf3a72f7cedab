#pragma once

// The innermost K-step of a matrix product, for each weight format and instruction set: one group
// of inputs from R rows times V vectors of a panel. A format says:
//   Sum            the accumulator vector
//   kGroup         inputs per K-step
//   kInputBytes    bytes of an encoded row per K-step
//   kWeightBytes   bytes of one vector of weights per K-step
//   kMaxRows       the tallest tile whose sums stay in registers
//   kWideRows      the tallest tile that can span a whole panel; taller ones span half
//   Rounds         optionally, a faster way through four K-steps
//   kFactor        if it `has_spans`, the power of two that its decoded codes are short of

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kPanelVectors = 4;
inline constexpr int kPanelWidth = kPanelVectors * kLanes;
static_assert(kPanelWidth <= kMaxPanelWidth);

inline constexpr int kFloatTileRows = kLanes >= 8 || kHas32Registers ? 6 : 4;
inline constexpr int kFloatWideRows = kHas32Registers ? 6 : 2;

// An encoded row is this, then its values, padded with zeros to a multiple of kScaleBlock.
struct alignas(64) RowHeader {
  float scale;           // all only for INT8
  uint32_t offset_term;  // what the weights' offset adds to each sum
  uint32_t outliers;
};

template <typename Format>
concept Scaled = requires {
  Format::kFactor;
};

// K-steps of a Scaled format in kScaleBlock inputs.
inline constexpr int kBlockSteps = 4;

template <int R>
using RowPointers = const std::byte* [R];

// Hides a pointer's value, so that the compiler loads through it again rather than keep the first
// load in a register that the tile needs.
template <typename T>
SLUICE_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <int R, int V, typename LoadWeights>
SLUICE_INLINE void add_outer_product(Floats (&sums)[R][V], const RowPointers<R>& inputs, size_t at,
                                     LoadWeights load_weights) {
  Floats weights[V];
  SLUICE_UNROLL
  for (int v = 0; v < V; ++v) weights[v] = load_weights(v);
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    const Floats input = splat(load<float>(inputs[r] + at));
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = mul_add(weights[v], input, sums[r][v]);
  }
}

template <DType kDType>
struct PlainFloatFormat {
  using Sum = Floats;
  static constexpr int kGroup = 1;
  static constexpr int kInputBytes = 4;
  static constexpr int kWeightBytes = kLanes * dtype_bytes(kDType);
  static constexpr int kMaxRows = kFloatTileRows;
  static constexpr int kWideRows = kFloatWideRows;

  template <int R, int V>
  static SLUICE_INLINE void k_step(Sum (&sums)[R][V], const std::byte* weights,
                                   const RowPointers<R>& inputs, size_t at) {
    add_outer_product(sums, inputs, at, [&](int v) {
      const std::byte* vector = weights + v * kWeightBytes;
      return kDType == DType::kF16 ? from_f16(load<Halves>(vector)) : load(vector);
    });
  }
};

using F32Format = PlainFloatFormat<DType::kF32>;
using F16Format = PlainFloatFormat<DType::kF16>;

// With a BF16 dot-product instruction, inputs are rounded to BF16; without, they stay FP32.
#if defined(__AVX512F__) && !defined(__AVX512BF16__)
inline constexpr bool kHasBf16Dot = false;
#else
inline constexpr bool kHasBf16Dot = kLanes == 16;
#endif

// x86 multiplies unsigned bytes by signed ones, so its INT8 weights are stored with an offset.
#if defined(__ARM_FEATURE_DOTPROD)
inline constexpr bool kHasByteDot = true;
inline constexpr int kInt8Offset = 0;
#elif defined(__AVXVNNI__)
inline constexpr bool kHasByteDot = true;
inline constexpr int kInt8Offset = 128;
#else
inline constexpr bool kHasByteDot = kLanes == 16;
inline constexpr int kInt8Offset = 128;
#endif

// The two dot products. Without the instructions, they are spelled out lane by lane, which
// lets any machine test the 16-lane kernels.
SLUICE_INLINE Floats dot_bf16_pairs(Floats sums, Words a, Words b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
#else
  sums = mul_add(bits_as<Floats>(a & 0xFFFF0000), bits_as<Floats>(b & 0xFFFF0000), sums);
  return mul_add(bits_as<Floats>(a << 16), bits_as<Floats>(b << 16), sums);
#endif
}

using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));

SLUICE_INLINE Words dot_byte_quads(Words sums, Words weights, Words inputs) {
#if defined(__AVX512VNNI__)
  return bits_as<Words>(_mm512_dpbusd_epi32(bits_as<__m512i>(sums), bits_as<__m512i>(weights),
                                            bits_as<__m512i>(inputs)));
#elif defined(__AVXVNNI__) && SLUICE_LANES == 8
  return bits_as<Words>(_mm256_dpbusd_avx_epi32(bits_as<__m256i>(sums), bits_as<__m256i>(weights),
                                                bits_as<__m256i>(inputs)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return bits_as<Words>(
      vdotq_s32(bits_as<int32x4_t>(sums), bits_as<int8x16_t>(weights), bits_as<int8x16_t>(inputs)));
#else
  const auto a = bits_as<UnsignedShorts>(weights);
  const auto b = bits_as<UnsignedShorts>(inputs);
  const Shorts even = bits_as<Shorts>(a & 0xFF) * (bits_as<Shorts>(b << 8) >> 8);
  const Shorts odd = bits_as<Shorts>(a >> 8) * (bits_as<Shorts>(b) >> 8);
  const auto add_halves = [](Shorts products) {
    const auto low = bits_as<Ints>(bits_as<Words>(products) << 16) >> 16;
    return bits_as<Words>(low + (bits_as<Ints>(products) >> 16));
  };
  return sums + add_halves(even) + add_halves(odd);
#endif
}

template <typename Sum, int R, int V, typename Dot>
SLUICE_INLINE void add_dot_products(Sum (&sums)[R][V], const Words (&vectors)[V],
                                    const RowPointers<R>& inputs, size_t at, Dot dot) {
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    const Words input = splat_word(inputs[r] + at);
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) {
      sums[r][v] = dot(sums[r][v], vectors[v], input);
      pin(sums[r][v]);
    }
  }
}

template <typename Sum, int R, int V, typename Dot>
SLUICE_INLINE void add_dot_products(Sum (&sums)[R][V], const std::byte* weights,
                                    const RowPointers<R>& inputs, size_t at, Dot dot) {
  Words vectors[V];
  SLUICE_UNROLL
  for (int v = 0; v < V; ++v) vectors[v] = load<Words>(weights + v * kVectorBytes);
  add_dot_products(sums, vectors, inputs, at, dot);
}

struct Bf16Format {
  using Sum = Floats;
  static constexpr int kGroup = 2;
  static constexpr int kInputBytes = kHasBf16Dot ? 4 : 8;
  static constexpr int kWeightBytes = kVectorBytes;
  static constexpr int kMaxRows = kFloatTileRows;
  static constexpr int kWideRows = kFloatWideRows;

  // Writes a vector of inputs, the first of which is number `index` of its row.
  static SLUICE_INLINE void store_inputs(Floats inputs, std::byte* row, int index) {
    if constexpr (kHasBf16Dot) {
      store(to_bf16_quickly(inputs), row + index * sizeof(uint16_t));
    } else {
      store(inputs, row + index * sizeof(float));
    }
  }

  template <int R, int V>
  static SLUICE_INLINE void k_step(Sum (&sums)[R][V], const std::byte* weights,
                                   const RowPointers<R>& inputs, size_t at) {
    if constexpr (kHasBf16Dot) {
      add_dot_products(sums, weights, inputs, at, dot_bf16_pairs);
    } else {
      add_outer_product(sums, inputs, at, [&](int v) {
        return bits_as<Floats>(load<Words>(weights + v * kVectorBytes) << 16);
      });
      const std::byte* again = opaque(weights);
      add_outer_product(sums, inputs, at + 4, [&](int v) {
        return bits_as<Floats>(load<Words>(again + v * kVectorBytes) & 0xFFFF0000);
      });
    }
  }
};

}  // namespace sluice::cpu::SLUICE_ISA
