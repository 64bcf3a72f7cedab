#pragma once

// INT8 weights times INT8 rows. Sums wrap round in 32 bits, and taking the row's `offset_term` off
// leaves the exact dot product.

#include <span>

#include "backend/cpu/kernels/formats.h"

#if defined(__ARM_FEATURE_DOTPROD)
#include "backend/cpu/kernels/neon_int8.h"
#endif

namespace sluice::cpu::SLUICE_ISA {

#if defined(SLUICE_PLAIN_AVX2)

// AVX2's byte product gives a saturating 16-bit sum for each half of a quad of inputs. Most codes
// are small enough that the sums of two quads can be added, whatever the weights. Where they are
// not, part of a quad is taken out of the row, and multiplied afterwards.
struct Int8Format {
  // A row has `RowHeader::outliers` of these after its codes.
  struct Outlier {
    uint32_t quad;
    uint32_t codes;
  };

  using Sum = Words;
  static constexpr int kGroup = 8;
  static constexpr int kInputBytes = kGroup;
  static constexpr int kWeightBytes = 2 * kVectorBytes;
  static constexpr int kMaxRows = 4;
  static constexpr int kWideRows = 2;
  static constexpr int kMaxStepOutliers = 3;
  static constexpr size_t kBlockBytes =
      kScaleBlock + kScaleBlock / kGroup * kMaxStepOutliers * sizeof(Outlier);

  template <typename CodesAt>
  static SLUICE_INLINE void store_row(int cols, std::byte* encoded, CodesAt codes_at) {
    auto* outliers = reinterpret_cast<Outlier*>(encoded + outliers_offset(cols));
    uint32_t count = 0;
    Words total{};
    for (int i = 0; i < cols; i += kGroup) {
      Ints codes = codes_at(i);
      total += bits_as<Words>(codes);
      // Two turns empty the first quad, and one leaves the second small enough.
      for (int turn = 0; may_overflow(codes); ++turn) {
        const Ints part = -max(-max(codes, Ints{} - kLimit / 2), Ints{} - kLimit / 2);
        const uint32_t quad = turn % 2;
        outliers[count++] = {i / 4 + quad, static_cast<uint32_t>(narrow(part) >> 32 * quad)};
        codes -= part & (quad == 0 ? first_lanes(4) : ~first_lanes(4));
      }
      store(narrow(codes), encoded + sizeof(RowHeader) + i);
    }
    auto* header = reinterpret_cast<RowHeader*>(encoded);
    header->offset_term = sum_lanes(total) * kInt8Offset;
    header->outliers = count;
  }

  template <int R, int V>
  static SLUICE_INLINE void k_step(Sum (&sums)[R][V], const std::byte* weights,
                                   const RowPointers<R>& inputs, size_t at) {
    SLUICE_UNROLL
    for (int first = 0; first < V; first += 2) {
      Words vectors[2][2];  // [quads, vectors]: registers have no room for more
      SLUICE_UNROLL
      for (int i = 0; i < 4; ++i) {
        vectors[i / 2][i % 2] =
            load<Words>(weights + i / 2 * kQuadBytes + (first + i % 2) * kVectorBytes);
      }
      SLUICE_UNROLL
      for (int r = 0; r < R; ++r) {
        const std::byte* row = R > 1 && first > 0 ? opaque(inputs[r]) : inputs[r];
        Shorts halves[2];
        SLUICE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Shorts product = multiply(vectors[i / 2][i % 2], splat_word(row + at + i / 2 * 4));
          halves[i % 2] = i < 2 ? product : halves[i % 2] + product;
          pin(halves[i % 2]);
        }
        SLUICE_UNROLL
        for (int v = 0; v < 2; ++v) {
          sums[r][first + v] += add_halves(halves[v]);
          pin(sums[r][first + v]);
        }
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
      const Words codes = splat_word(&outlier.codes);
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        sums[v] += add_halves(multiply(load<Words>(weights + v * kVectorBytes), codes));
    }
    SLUICE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) store(sums[v], place + v * kLanes);
  }

 private:
  static constexpr size_t kQuadBytes = size_t{kPanelVectors} * kVectorBytes;
  // For the codes of one sign in a 16-bit sum, together. They meet weights of up to 255.
  static constexpr int kLimit = INT16_MAX / UINT8_MAX;

  static constexpr size_t outliers_offset(int cols) {
    return sizeof(RowHeader) + round_up(cols, kGroup);
  }

  static SLUICE_INLINE Shorts multiply(Words weights, Words inputs) {
    return bits_as<Shorts>(
        _mm256_maddubs_epi16(bits_as<__m256i>(weights), bits_as<__m256i>(inputs)));
  }

  // The ones stay in memory, where the compiler would give them a register that the tile needs.
  static SLUICE_INLINE Words add_halves(Shorts halves) {
    static constexpr Words kOnes = Words{} + 0x00010001;
    Words sums;
    asm("vpmaddwd %2, %1, %0" : "=x"(sums) : "x"(halves), "m"(kOnes));
    return sums;
  }

  static SLUICE_INLINE uint64_t narrow(Ints codes) {
    const auto wide = bits_as<__m256i>(codes);
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    return _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
  }

  static SLUICE_INLINE bool may_overflow(Ints codes) {
    const auto sums_of = [](Ints x) __attribute__((always_inline)) {
      x += swap_lanes<1>(x, std::make_integer_sequence<int, kLanes>());
      return x + swap_lanes<4>(x, std::make_integer_sequence<int, kLanes>());
    };
    const Ints largest = max(sums_of(max(codes, Ints{})), sums_of(max(-codes, Ints{})));
    return _mm256_movemask_epi8(bits_as<__m256i>(largest > kLimit)) != 0;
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
