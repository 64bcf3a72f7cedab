#pragma once

// The formats that `takes_int8_blocks`. A block of 32 inputs has one scale. It is multiplied
// exactly, in integers, as a whole or in halves where the weights' scales change every 16 inputs.
// The sum is then scaled into a float total.
//
// A block is eight quads. A quad is the four inputs that one word of decoded codes meets.

#include <type_traits>

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kBlockQuads = 8;

// Codes that span a whole byte are "wide". AVX2 has to take those signed.
#if defined(SLUICE_PLAIN_AVX2)
inline constexpr int kWideOffset = 0;
#else
inline constexpr int kWideOffset = kInt8Offset;
#endif

struct alignas(64) InputBlock {
  // Of the inputs that are summed together.
  struct Terms {
    uint32_t start;  // the sum that cancels the offset of the decoded codes
    float total;     // their values added up, which meets the weights' own offsets
  };

  void add_offset(float value) {
    offset = value;
    whole.total += kScaleBlock * value;
    for (Terms& half : halves) half.total += kScaleBlock * value / 2;
  }

  int8_t codes[kScaleBlock];  // by quads
  float scale;
  float offset;  // only if the inputs are asymmetric: a value is its code * scale + offset
  Terms whole;
  Terms halves[2];
};

// Each kind of code decodes one vector of a quad from a block of a panel, which is [kBits, outputs]
// of words. The result is bytes: each code's value as a whole number, plus kOffset.
template <int kCodeBits>
struct IntegerCodes {
  static constexpr int kBits = kCodeBits;
  static constexpr bool kIsWide = kBits == 8;
  static constexpr int kOffset = kIsWide ? kWideOffset : 1 << (kBits - 1);
  static constexpr float kFactor = 1;

  explicit IntegerCodes(const Scaling& /*scaling*/) {}

  static SLUICE_INLINE Words decode(const std::byte* block, int quad, int vector) {
    const auto word = [&](int index) __attribute__((always_inline)) {
      return load<Words>(block + (index * kPanelVectors + vector) * kVectorBytes);
    };
    constexpr uint32_t kOnes = 0x01010101;
    if constexpr (kIsWide) return word(quad) ^ kOffset * kOnes;
    if constexpr (kBits == 6) {
      const int first = quad / 4 * 3;
      if (quad % 4 < 3) return word(first + quad % 4) & 0x3F * kOnes;
      const auto top = [&](int index) { return word(first + index) & 0xC0 * kOnes; };
      return ((top(0) >> 2 | top(1)) >> 2 | top(2)) >> 2;
    }
    const Words low = word(quad / 2) >> quad % 2 * 4 & 0xF * kOnes;
    if constexpr (kBits == 4) return low;
    const Words fifth = quad < 4 ? word(4) << (4 - quad) : word(4) >> (quad - 4);
    return low | (fifth & 0x10 * kOnes);
  }
};

// 4-bit codes that are looked up: in the matrix's codebook, or among E2M1's values times two.
template <bool kHasCodebook>
class TableCodes {
 public:
  static constexpr int kBits = 4;
  static constexpr bool kIsWide = kHasCodebook;
  static constexpr int kOffset = kIsWide ? kWideOffset : 12;
  static constexpr float kFactor = kHasCodebook ? 1 : 0.5F;

  SLUICE_INLINE explicit TableCodes(const Scaling& scaling) {
    static constexpr Codebook kE2m1 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    table_ = load<Table>((kHasCodebook ? *scaling.codebook : kE2m1).data()) + uint8_t{kOffset};
  }

  SLUICE_INLINE Words decode(const std::byte* block, int quad, int vector) const {
    const Words nibbles = IntegerCodes<4>::decode(block, quad, vector);
#if defined(__AVX512BW__)
    const __m512i table = _mm512_maskz_broadcast_i32x4(0xFFFF, bits_as<__m128i>(table_));
    return bits_as<Words>(_mm512_shuffle_epi8(table, bits_as<__m512i>(nibbles)));
#elif defined(__AVX2__)
    const __m256i table = _mm256_broadcastsi128_si256(bits_as<__m128i>(table_));
    return bits_as<Words>(_mm256_shuffle_epi8(table, bits_as<__m256i>(nibbles)));
#elif defined(__aarch64__) && SLUICE_LANES == 4
    return bits_as<Words>(vqtbl1q_u8(bits_as<uint8x16_t>(table_), bits_as<uint8x16_t>(nibbles)));
#else
    uint8_t bytes[kVectorBytes];
    store(nibbles, bytes);
#pragma GCC unroll 1
    for (uint8_t& byte : bytes) byte = table_[byte];
    return load<Words>(bytes);
#endif
  }

 private:
  using Table = uint8_t __attribute__((vector_size(16)));
  Table table_;
};

// How quads are multiplied and summed. Without a dot product of bytes, codes that are not wide get
// two 16-bit sums for each output: those hold 32 inputs times 5 bits, or 16 times 6 bits. With
// `kRowScale`, every block of a row has the same scale, which is left for the end.
template <bool kHasShortSums, int kPartCount, bool kRowScale, bool kHasInputOffset>
struct BlockProducts {
  static constexpr int kParts = kPartCount;
  static constexpr bool kIsAsymmetric = kHasInputOffset;

  using Sum = std::conditional_t<kHasShortSums, UnsignedShorts, Words>;

  static SLUICE_INLINE const InputBlock::Terms& terms(const InputBlock& inputs, int part) {
    return kParts == 1 ? inputs.whole : inputs.halves[part];
  }

  static SLUICE_INLINE Sum dot(Sum sums, Words weights, Words inputs) {
#if defined(SLUICE_PLAIN_AVX2)
    const auto a = bits_as<__m256i>(weights);
    const auto b = bits_as<__m256i>(inputs);
    if constexpr (kHasShortSums) {
      return sums + bits_as<Sum>(_mm256_maddubs_epi16(a, b));
    } else {
      // With the weights' signs moved to the inputs, a pair of products cannot saturate.
      const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
      return sums + bits_as<Sum>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
#else
    if constexpr (kHasShortSums) {
      const auto a = bits_as<UnsignedShorts>(weights);
      const auto b = bits_as<UnsignedShorts>(inputs);
      return sums + bits_as<Sum>(bits_as<Shorts>(a & 0xFF) * (bits_as<Shorts>(b << 8) >> 8) +
                                 bits_as<Shorts>(a >> 8) * (bits_as<Shorts>(b) >> 8));
    } else {
      return dot_byte_quads(sums, weights, inputs);
    }
#endif
  }

  static SLUICE_INLINE Floats add_scaled(Floats total, Sum sum, Floats scales, Floats input_scale) {
    auto exact = bits_as<Ints>(sum);
    if constexpr (kHasShortSums) {
#if defined(SLUICE_PLAIN_AVX2)
      exact = bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(sum), _mm256_set1_epi16(1)));
#else
      exact = (bits_as<Ints>(bits_as<Words>(sum) << 16) >> 16) + (exact >> 16);
#endif
    }
    const Floats value = __builtin_convertvector(exact, Floats);
    return kRowScale ? mul_add(value, scales, total) : mul_add(value * scales, input_scale, total);
  }
};

// A block is summed in `kParts` parts.
template <typename CodesType, int kParts = 1, bool kRowScale = false>
struct BlockFormat {
  using Codes = CodesType;
  static constexpr bool kHasShortSums = !kHasByteDot && !Codes::kIsWide;
  using Products = BlockProducts<kHasShortSums, kParts, kRowScale, Codes::kBits == 8>;
  using InHalves = BlockFormat<Codes, 2>;

  static constexpr int kGroup = kScaleBlock / kBlockSteps;
  static constexpr int kInputBytes = sizeof(InputBlock) / kBlockSteps;
  static constexpr int kWeightBytes = Codes::kBits * kVectorBytes / kBlockSteps;
  static constexpr int kMaxRows = 6;
  static constexpr int kWideRows = 2;
  static constexpr float kFactor = Codes::kFactor;

  static SLUICE_INLINE void store_inputs(const int8_t (&codes)[kScaleBlock], float scale,
                                         InputBlock& out) {
    using Half = int8_t __attribute__((vector_size(16)));
    using HalfShorts = int16_t __attribute__((vector_size(16)));
    const auto terms = [&](int low, int high) {
      const uint32_t apart = (-Codes::kOffset * low & 0xFFFF) | -Codes::kOffset * high << 16;
      const uint32_t together = -Codes::kOffset * (low + high);
      return InputBlock::Terms{kHasShortSums ? apart : together,
                               static_cast<float>(low + high) * (kRowScale ? 1 : scale)};
    };
    int low[2];  // of the first two inputs of each quad
    int high[2];
    SLUICE_UNROLL
    for (int index = 0; index < 2; ++index) {
      auto half = load<Half>(codes + 16 * index);
      // Nibbles unpack to the even codes of each eight, and then the odd.
      if constexpr (Codes::kBits < 6) {
        half = __builtin_shufflevector(half, half, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13,
                                       15);
      }
      store(half, out.codes + 16 * index);
      const auto pairs = bits_as<HalfShorts>(half);
      HalfShorts sums = (((pairs & 0xFF) ^ 0x80) - 0x80) + (pairs >> 8);
      sums += __builtin_shufflevector(sums, sums, 4, 5, 6, 7, 0, 1, 2, 3);
      sums += __builtin_shufflevector(sums, sums, 2, 3, 0, 1, 6, 7, 4, 5);
      low[index] = sums[0];
      high[index] = sums[1];
      out.halves[index] = terms(low[index], high[index]);
    }
    out.whole = terms(low[0] + low[1], high[0] + high[1]);
    out.scale = scale;
  }
};

using W4a8Format = BlockFormat<IntegerCodes<4>, 1, true>;

template <typename Format>
concept TakesBlocks = requires {
  typename Format::Codes;
};

// Calls `use` with the BlockFormat of a type that `takes_int8_blocks`.
template <typename Use>
SLUICE_INLINE void with_block_format(DType format, Use use) {
  switch (format) {
    case DType::kGroupedInt8:
      return use(BlockFormat<IntegerCodes<8>>());
    case DType::kInt6:
      return use(BlockFormat<IntegerCodes<6>, 2>());
    case DType::kInt5:
      return use(BlockFormat<IntegerCodes<5>>());
    case DType::kW4a8:
      return use(W4a8Format());
    case DType::kFp4:
      return use(BlockFormat<TableCodes<false>>());
    case DType::kLut4:
      return use(BlockFormat<TableCodes<true>>());
    default:
      return use(BlockFormat<IntegerCodes<4>>());
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
