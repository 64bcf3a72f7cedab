#pragma once

// INT8 weights times INT8 rows. Sums wrap round in 32 bits, and taking the row's `offset_term` off
// leaves the exact dot product.

#include <array>
#include <span>

#include "backend/cpu/kernels/formats.h"

#if defined(__ARM_FEATURE_DOTPROD)
#include "backend/cpu/kernels/neon_int8.h"
#endif

namespace sluice::cpu::SLUICE_ISA {

#if defined(SLUICE_PLAIN_AVX2)

// AVX2's byte product gives 16-bit sums of pairs, and saturates. Nearly all of a row's codes are
// small enough that, whatever the weights, no pair saturates and two such sums can be added. Where
// they are not, they are clamped, and what that takes off is multiplied afterwards.
struct Int8Format {
  // A K-step of a row. The first two codes of both quads share one sum, and the last two another.
  struct Step {
    int8_t quads[2][4];
    int16_t starts[2];  // the sums that cancel the weights' offset
  };

  // A row has `RowHeader::outliers` of these after its K-steps.
  struct Outlier {
    uint32_t quad;
    int8_t excess[4];
  };

  using Sum = Words;
  static constexpr int kGroup = 8;
  static constexpr int kInputBytes = sizeof(Step);
  static constexpr int kWeightBytes = 2 * kVectorBytes;
  static constexpr int kMaxRows = 4;
  static constexpr int kWideRows = 2;
  static constexpr size_t kBlockBytes = kScaleBlock / kGroup * (sizeof(Step) + 2 * sizeof(Outlier));
  static constexpr size_t kQuadBytes = size_t{kPanelVectors} * kVectorBytes;

  static constexpr size_t outliers_offset(int cols) {
    return sizeof(RowHeader) + ceil_div(cols, kGroup) * sizeof(Step);
  }

  // `codes_at(i)` gives a vector of codes from input i on, none of which is -128.
  template <typename CodesAt>
  static SLUICE_INLINE void store_row(int cols, std::byte* encoded, CodesAt codes_at) {
    auto* step = reinterpret_cast<Step*>(encoded + sizeof(RowHeader));
    auto* outliers = reinterpret_cast<Outlier*>(encoded + outliers_offset(cols));
    uint32_t count = 0;
    Ints all_excess{};
    for (int i = 0; i < cols; i += kGroup, ++step) {
      Ints codes = codes_at(i);
      if (may_overflow(codes)) {
        const Ints clamped = -max(-max(codes, Ints{} - kSafeCode), Ints{} - kSafeCode);
        const auto quads = bits_as<std::array<uint32_t, 2>>(narrow(codes - clamped));
        for (uint32_t quad = 0; quad < 2; ++quad) {
          outliers[count].quad = i / 4 + quad;
          store(quads[quad], outliers[count].excess);
          count += quads[quad] != 0 ? 1 : 0;
        }
        all_excess += codes - clamped;
        codes = clamped;
      }
      store(narrow(codes), step->quads);
      const Ints starts = add_quads(add_pairs(codes)) * -kInt8Offset;
      step->starts[0] = static_cast<int16_t>(starts[0]);
      step->starts[1] = static_cast<int16_t>(starts[2]);
    }
    auto* header = reinterpret_cast<RowHeader*>(encoded);
    header->offset_term = sum_lanes(all_excess) * kInt8Offset;
    header->outliers = count;
  }

  template <int R, int V>
  static SLUICE_INLINE void k_step(Sum (&sums)[R][V], const std::byte* weights,
                                   const RowPointers<R>& inputs, size_t at) {
    SLUICE_UNROLL
    for (int first = 0; first < V; first += 2) {
      Words vectors[2][2];  // [quads, vectors]: registers have no room for more
      SLUICE_UNROLL
      for (int i = 0; i < 4; ++i)
        vectors[i / 2][i % 2] =
            load<Words>(weights + i / 2 * kQuadBytes + (first + i % 2) * kVectorBytes);
      SLUICE_UNROLL
      for (int r = 0; r < R; ++r) {
        const std::byte* row = R > 1 && first > 0 ? opaque(inputs[r]) : inputs[r];
        add_step(&sums[r][first], vectors, *reinterpret_cast<const Step*>(row + at));
      }
    }
  }

  // Completes one row's sums of a panel.
  static SLUICE_INLINE void add_outliers(const std::byte* panel, const std::byte* row, int cols,
                                         float* place) {
    const auto* outliers = reinterpret_cast<const Outlier*>(row + outliers_offset(cols));
    Words sums[kPanelVectors];
    SLUICE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[v] = load<Words>(place + v * kLanes);
    for (const Outlier& outlier :
         std::span(outliers, reinterpret_cast<const RowHeader*>(row)->outliers)) {
      const std::byte* weights = panel + outlier.quad * kQuadBytes;
      const Words excess = splat_word(outlier.excess);
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        sums[v] += add_halves(multiply(load<Words>(weights + v * kVectorBytes), excess));
    }
    SLUICE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) store(sums[v], place + v * kLanes);
  }

 private:
  static constexpr int kSafeCode = 63;  // and the excess, at most 64, is safe in pairs

  static SLUICE_INLINE UnsignedShorts multiply(Words weights, Words inputs) {
    return bits_as<UnsignedShorts>(
        _mm256_maddubs_epi16(bits_as<__m256i>(weights), bits_as<__m256i>(inputs)));
  }

  // The ones stay in memory, where the compiler would give them a register that the tile needs.
  static SLUICE_INLINE Words add_halves(UnsignedShorts halves) {
    static constexpr Words kOnes = Words{} + 0x00010001;
    Words sums;
    asm("vpmaddwd %2, %1, %0" : "=x"(sums) : "x"(halves), "m"(kOnes));
    return sums;
  }

  static SLUICE_INLINE void add_step(Words* sums, const Words (&weights)[2][2], const Step& step) {
    UnsignedShorts pairs[2];
    const auto update = [&](const void* word, auto value) __attribute__((always_inline)) {
      const Words input = splat_word(word);
      SLUICE_UNROLL
      for (int v = 0; v < 2; ++v) {
        pairs[v] = value(v, input);
        pin(pairs[v]);
      }
    };
    update(step.quads[0], [&](int v, Words x) { return multiply(weights[0][v], x); });
    update(step.starts, [&](int v, Words x) { return pairs[v] + bits_as<UnsignedShorts>(x); });
    update(step.quads[1], [&](int v, Words x) { return pairs[v] + multiply(weights[1][v], x); });
    SLUICE_UNROLL
    for (int v = 0; v < 2; ++v) {
      sums[v] += add_halves(pairs[v]);
      pin(sums[v]);
    }
  }

  static SLUICE_INLINE Ints add_pairs(Ints x) {
    return x + swap_lanes<1>(x, std::make_integer_sequence<int, kLanes>());
  }
  static SLUICE_INLINE Ints add_quads(Ints x) {
    return x + swap_lanes<4>(x, std::make_integer_sequence<int, kLanes>());
  }
  static SLUICE_INLINE Bytes narrow(Ints codes) {
    const auto wide = bits_as<__m256i>(codes);
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    return bits_as<Bytes>(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
  }

  // A pair meets weights of up to 255, and the four codes of a sum weights of -128 to 127.
  static SLUICE_INLINE bool may_overflow(Ints codes) {
    const Ints pairs = add_pairs(codes);
    const Ints too_large = (max(pairs, -pairs) > INT16_MAX / 255) |
                           (add_quads(add_pairs(max(codes, -codes))) > INT16_MAX / 128);
    return _mm256_movemask_epi8(bits_as<__m256i>(too_large)) != 0;
  }
};

#else

struct Int8Format {
  using Sum = Words;
  static constexpr int kGroup = 4;
  static constexpr int kInputBytes = 4;
  static constexpr int kWeightBytes = kVectorBytes;
  static constexpr int kMaxRows = kHasByteDot ? 6 : 4;
  static constexpr int kWideRows = !kHasByteDot ? 1 : kFloatWideRows;
  static constexpr size_t kBlockBytes = kScaleBlock;
#if defined(__ARM_FEATURE_DOTPROD)
  using Rounds = NeonRounds;
#endif

  template <typename CodesAt>
  static SLUICE_INLINE void store_row(int cols, std::byte* encoded, CodesAt codes_at) {
    Words total{};
    for (int i = 0; i < cols; i += kLanes) {
      const Ints codes = codes_at(i);
      store(__builtin_convertvector(codes, Bytes), encoded + sizeof(RowHeader) + i);
      total += bits_as<Words>(codes);
    }
    reinterpret_cast<RowHeader*>(encoded)->offset_term = sum_lanes(total) * kInt8Offset;
  }

  template <int R, int V>
  static SLUICE_INLINE void k_step(Sum (&sums)[R][V], const std::byte* weights,
                                   const RowPointers<R>& inputs, size_t at) {
    add_dot_products(sums, weights, inputs, at, dot_byte_quads);
  }
};

#endif

}  // namespace sluice::cpu::SLUICE_ISA
