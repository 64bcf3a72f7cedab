#include "checkpoint/gguf/ggml_types.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "checkpoint/gguf/iq_grids.h"

// The comment on each decoder lists the fields of a block in order, with their sizes in bytes. `d`
// is the scale and `dmin` the min, both in F16.

namespace sluice::gguf {
namespace {

using Block = const uint8_t* __restrict;
using Codes = uint8_t* __restrict;

template <typename T>
T read_at(Block bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

float f16_at(Block bytes) { return f16_to_float(read_at<uint16_t>(bytes)); }

// Field `index` of kBits bits, counted from the lowest bit of the first byte.
template <int kBits>
int field(Block bytes, int index) {
  return bytes[index * kBits / 8] >> index * kBits % 8 & ((1 << kBits) - 1);
}

// Most types store codes in planes: the lowest kBits of kBytes bytes, then their next kBits, and so
// on. Calls `use(index, bits)` for each of kCount codes.
template <int kBits, int kBytes, int kCount, typename Use>
void for_each_in_planes(Block bytes, Use use) {
  constexpr int kPlanes = 8 / kBits;
#pragma GCC unroll 16
  for (int plane = 0; plane < kCount / kBytes; ++plane) {
    uint8_t own[kBytes];  // a copy, which the compiler knows that `use` leaves alone
    std::memcpy(own, bytes + plane / kPlanes * kBytes, kBytes);
#pragma GCC unroll 1
    for (int i = 0; i < kBytes; ++i) {
      const auto bits = static_cast<uint8_t>(own[i] >> plane % kPlanes * kBits);
      use(plane * kBytes + i, static_cast<uint8_t>(bits & ((1 << kBits) - 1)));
    }
  }
}

template <int kBits, int kBytes, int kCount>
void set_low_bits(Block bytes, Codes codes, uint8_t added = 0) {
  for_each_in_planes<kBits, kBytes, kCount>(bytes,
                                            [&](int i, uint8_t bits) { codes[i] = bits + added; });
}

template <int kBits, int kShift>
void add_high_bits(Block bytes, Codes codes) {
  for_each_in_planes<kBits, 32, 256>(bytes,
                                     [&](int i, uint8_t bits) { codes[i] += bits << kShift; });
}

// d 2, codes 16.
void q4_0(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  set_low_bits<4, 16, 32>(block + 2, codes);
}

// d 2, what is added 2, codes 16.
void q4_1(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  scales[1] = -f16_at(block + 2);
  set_low_bits<4, 16, 32>(block + 4, codes);
}

// As those two, with the fifth bits, 4, before the codes.
template <bool kHasMin>
void q5(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  if (kHasMin) scales[1] = -f16_at(block + 2);
  const uint8_t* fifth_bits = block + (kHasMin ? 4 : 2);
  set_low_bits<4, 16, 32>(fifth_bits + 4, codes);
  for (int i = 0; i < 32; i += 8) {
    // Bit n goes to byte n, where a carry takes it to the top.
    const uint64_t spread = fifth_bits[i / 8] * 0x0101010101010101U & 0x8040201008040201U;
    const uint64_t eight =
        read_at<uint64_t>(codes + i) | ((spread + 0x7F7F7F7F7F7F7F7FU) >> 3 & 0x1010101010101010U);
    std::memcpy(codes + i, &eight, sizeof(eight));
  }
}

// d 2, codes 32.
void q8_0(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  std::memcpy(codes, block + 2, 32);
}

// d 2, codes 16: one bit for -1 or 1, or two bits for -1 to 2.
template <int kBits>
void q1_or_q2(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  for (int i = 0; i < 128 / kBits; ++i) codes[i] = 7 + field<kBits>(block + 2, i) * (2 / kBits);
}

// Multipliers of d and dmin in turn 16, codes 64, d 2, dmin 2.
void q2_k(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block + 80);
  scales[1] = f16_at(block + 82);
  for (int i = 0; i < 32; ++i) scales[2 + i] = static_cast<float>(field<4>(block, i));
  set_low_bits<2, 32, 256>(block + 16, codes);
}

// Third bits 32, codes 64, the multipliers' low bits 8 and high bits 4, d 2.
void q3_k(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block + 108);
  uint8_t low[16];
  set_low_bits<4, 8, 16>(block + 96, low);
  for_each_in_planes<2, 4, 16>(block + 104, [&](int i, uint8_t high) {
    scales[1 + i] = static_cast<float>(low[i] + 16 * high - 32);
  });
  set_low_bits<2, 32, 256>(block + 32, codes, 4);
  add_high_bits<1, 2>(block, codes);
}

// d 2, dmin 2, 6-bit multipliers 12. Those of the first four subgroups are the low bits of eight
// bytes, whose other bits complete the nibbles of the last four.
void read_k_scales(Block block, float* scales) {
  scales[0] = f16_at(block);
  scales[1] = f16_at(block + 2);
  for (int is_min = 0; is_min < 2; ++is_min) {
    for (int i = 0; i < 4; ++i) {
      const int early = block[4 + 4 * is_min + i];
      const int late = field<4>(block + 12 + i, is_min) | early >> 6 << 4;
      scales[2 + 2 * i + is_min] = static_cast<float>(early & 63);
      scales[10 + 2 * i + is_min] = static_cast<float>(late);
    }
  }
}

// Those scales 16, codes 128.
void q4_k(Block block, Codes codes, float* scales) {
  read_k_scales(block, scales);
  set_low_bits<4, 32, 256>(block + 16, codes);
}

// Those scales 16, fifth bits 32, codes 128.
void q5_k(Block block, Codes codes, float* scales) {
  read_k_scales(block, scales);
  set_low_bits<4, 32, 256>(block + 48, codes);
  add_high_bits<1, 4>(block + 16, codes);
}

// Low bits 128, high bits 64, multipliers 16, d 2.
void q6_k(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block + 208);
  decode_scales(ScaleType::kInt8, block + 192, 16, scales + 1);
  set_low_bits<4, 64, 256>(block, codes);
  add_high_bits<2, 4>(block + 128, codes);
}

// Ternary digits in runs of 32, 16 and 4 bytes, d 2. A byte is a fraction, with a digit per plane.
void tq1_0(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block + 52);
  for (const int bytes : {32, 16, 4}) {
    for (int power = 1; power < (bytes == 4 ? 81 : 243); power *= 3) {
      for (int i = 0; i < bytes; ++i) *codes++ = 7 + ((block[i] * power & 0xFF) * 3 >> 8);
    }
    block += bytes;
  }
}

// Codes 64, d 2.
void tq2_0(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block + 64);
  set_low_bits<2, 32, 256>(block, codes, 7);
}

// The scale in E8M0 1, codes 16.
void mxfp4(Block block, Codes codes, float* scales) {
  decode_scales(ScaleType::kE8m0, block, 1, scales);
  set_low_bits<4, 16, 32>(block + 1, codes);
}

// Multipliers in unsigned E4M3 4, codes 32. The scale is a tensor of its own.
void nvfp4(Block block, Codes codes, float* scales) {
  scales[0] = 1;
  for (int i = 0; i < 4; ++i) {
    const uint8_t bits = block[i] == 0x7F ? 0 : block[i] & 0x7F;
    decode_scales(ScaleType::kE4m3, &bits, 1, scales + 1 + i);
  }
  set_low_bits<4, 8, 64>(block + 4, codes);
}

// d 2, the multipliers' high bits 2 and low bits 4, codes 128.
void iq4_xs(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  for (int i = 0; i < 8; ++i)
    scales[1 + i] = static_cast<float>(field<4>(block + 4, i) + 16 * field<2>(block + 2, i) - 32);
  set_low_bits<4, 16, 256>(block + 8, codes);
}

// In the other IQ types, a code is a level of a grid's point, plus 8 if it is negative. Their
// multipliers are odd numbers, and `d` is divided to make the codebooks whole numbers.
constexpr Codebook kIq1Values = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
constexpr Codebook kIq2Values = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
constexpr Codebook kIq3xxsValues = {4,  12,  20,  28,  36,  44,  52,  62,
                                    -4, -12, -20, -28, -36, -44, -52, -62};
constexpr Codebook kIq3sValues = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
constexpr Codebook kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};

float odd_number(uint32_t index) { return static_cast<float>(2 * index + 1); }

// Seven stored signs, and the eighth that makes their parity even.
uint32_t with_parity(uint32_t signs) {
  signs &= 0x7F;
  return signs | (std::popcount(signs) & 1) << 7;
}

template <int kCount>
void set_point(const Grid& grid, uint32_t index, uint32_t signs, Codes codes) {
  for (int i = 0; i < kCount; ++i) codes[i] = grid[index][i] | (signs >> i & 1) << 3;
}

// d 2, then for each 32: indices 4, and a word of four sets of signs and the multiplier.
void iq2_xxs(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block) / 8;
  for (int i = 0; i < 32; ++i) {
    const uint8_t* own = block + 2 + i / 4 * 8;
    const auto word = read_at<uint32_t>(own + 4);
    scales[1 + i / 4] = odd_number(word >> 28);
    set_point<8>(iq_grids().iq2_xxs, own[i % 4], with_parity(word >> i % 4 * 7), codes + 8 * i);
  }
}

// d 2, a 9-bit index and its signs in each two bytes of 64, multipliers 8.
void iq2_xs(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block) / 8;
  for (int i = 0; i < 32; ++i) {
    const auto both = read_at<uint16_t>(block + 2 + 2 * i);
    scales[1 + i / 2] = odd_number(field<4>(block + 66, i / 2));
    set_point<8>(iq_grids().iq2_xs, both & 511, with_parity(both >> 9), codes + 8 * i);
  }
}

// d 2, indices 32, signs 32, the indices' high bits 8, multipliers 8.
void iq2_s(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block) / 8;
  for (int i = 0; i < 32; ++i) {
    const int index = block[2 + i] | field<2>(block + 66, i) << 8;
    scales[1 + i / 2] = odd_number(field<4>(block + 74, i / 2));
    set_point<8>(iq_grids().iq2_s, index, block[34 + i], codes + 8 * i);
  }
}

// d 2, indices 64, then IQ2_XXS's word for each 32.
void iq3_xxs(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block) / 4;
  for (int i = 0; i < 64; ++i) {
    const auto word = read_at<uint32_t>(block + 66 + i / 8 * 4);
    const uint32_t signs = with_parity(word >> i / 2 % 4 * 7) >> i % 2 * 4;
    scales[1 + i / 8] = odd_number(word >> 28);
    set_point<4>(iq_grids().iq3_xxs, block[2 + i], signs, codes + 4 * i);
  }
}

// d 2, indices 64, their high bits 8, signs 32, multipliers 4.
void iq3_s(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block);
  for (int i = 0; i < 64; ++i) {
    const int index = block[2 + i] | field<1>(block + 66, i) << 8;
    scales[1 + i / 8] = odd_number(field<4>(block + 106, i / 8));
    set_point<4>(iq_grids().iq3_s, index, field<4>(block + 74, i), codes + 4 * i);
  }
}

// d 2, indices 32, and two bytes for each 32: the high bits of its four indices, its multiplier,
// and the sign of the eighth that is added to its levels.
void iq1_s(Block block, Codes codes, float* scales) {
  scales[0] = f16_at(block) / 8;
  for (int i = 0; i < 32; ++i) {
    const auto rest = read_at<uint16_t>(block + 34 + i / 4 * 2);
    const int index = block[2 + i] | (rest >> i % 4 * 3 & 7) << 8;
    scales[1 + i / 4] = odd_number(rest >> 12 & 7);
    set_point<8>(iq_grids().iq1_s, index, (rest >> 15) * 0xFF, codes + 8 * i);
  }
}

// Indices 32, a nibble of high bits and sign for each 16, and four times two bytes that hold four
// multipliers and a nibble of d.
void iq1_m(Block block, Codes codes, float* scales) {
  uint16_t d = 0;
  for (int i = 0; i < 32; ++i) {
    const int rest = field<4>(block + 32, i);
    const auto multipliers = read_at<uint16_t>(block + 48 + i / 8 * 2);
    d |= multipliers >> 12 << i / 8 * 4;
    scales[1 + i / 2] = odd_number(multipliers >> i / 2 % 4 * 3 & 7);
    set_point<8>(iq_grids().iq1_s, block[i] | (rest & 7) << 8, (rest >> 3) * 0xFF, codes + 8 * i);
  }
  scales[0] = f16_to_float(d) / 8;
}

constexpr Scaling in_f16(int group, int subgroup = 0, Offsets offsets = Offsets::kNone) {
  return {.group = group, .type = ScaleType::kF16, .offsets = offsets, .subgroup = subgroup};
}

constexpr Scaling looked_up(const Codebook& codebook, int subgroup,
                            ScaleType type = ScaleType::kF32) {
  return {
      .group = subgroup > 0 ? 256 : 32, .type = type, .subgroup = subgroup, .codebook = &codebook};
}

constexpr Offsets kMins = Offsets::kMins;
constexpr Scaling kNvfp4Blocks = {.group = 64, .subgroup = 16, .subtype = ScaleType::kE4m3};

constexpr GgmlType kTypes[] = {
    {0, "F32", 1, 4, DType::kF32},
    {1, "F16", 1, 2, DType::kF16},
    {2, "Q4_0", 32, 18, DType::kInt4, in_f16(32), q4_0},
    {3, "Q4_1", 32, 20, DType::kInt4, in_f16(32, 0, kMins), q4_1},
    {6, "Q5_0", 32, 22, DType::kInt5, in_f16(32), q5<false>},
    {7, "Q5_1", 32, 24, DType::kInt5, in_f16(32, 0, kMins), q5<true>},
    {8, "Q8_0", 32, 34, DType::kGroupedInt8, in_f16(32), q8_0},
    {10, "Q2_K", 256, 84, DType::kInt4, in_f16(256, 16, kMins), q2_k},
    {11, "Q3_K", 256, 110, DType::kInt4, in_f16(256, 16), q3_k},
    {12, "Q4_K", 256, 144, DType::kInt4, in_f16(256, 32, kMins), q4_k},
    {13, "Q5_K", 256, 176, DType::kInt5, in_f16(256, 32, kMins), q5_k},
    {14, "Q6_K", 256, 210, DType::kInt6, in_f16(256, 16), q6_k},
    {16, "IQ2_XXS", 256, 66, DType::kLut4, looked_up(kIq2Values, 32), iq2_xxs},
    {17, "IQ2_XS", 256, 74, DType::kLut4, looked_up(kIq2Values, 16), iq2_xs},
    {18, "IQ3_XXS", 256, 98, DType::kLut4, looked_up(kIq3xxsValues, 32), iq3_xxs},
    {19, "IQ1_S", 256, 50, DType::kLut4, looked_up(kIq1Values, 32), iq1_s},
    {20, "IQ4_NL", 32, 18, DType::kLut4, looked_up(kIq4Values, 0, ScaleType::kF16), q4_0},
    {21, "IQ3_S", 256, 110, DType::kLut4, looked_up(kIq3sValues, 32), iq3_s},
    {22, "IQ2_S", 256, 82, DType::kLut4, looked_up(kIq2Values, 16), iq2_s},
    {23, "IQ4_XS", 256, 136, DType::kLut4, looked_up(kIq4Values, 32, ScaleType::kF16), iq4_xs},
    {29, "IQ1_M", 256, 56, DType::kLut4, looked_up(kIq1Values, 16), iq1_m},
    {30, "BF16", 1, 2, DType::kBf16},
    {34, "TQ1_0", 256, 54, DType::kInt4, in_f16(256), tq1_0},
    {35, "TQ2_0", 256, 66, DType::kInt4, in_f16(256), tq2_0},
    {39, "MXFP4", 32, 17, DType::kFp4, {32, ScaleType::kE8m0}, mxfp4},
    {40, "NVFP4", 64, 36, DType::kFp4, kNvfp4Blocks, nvfp4},
    {41, "Q1_0", 128, 18, DType::kInt4, in_f16(128), q1_or_q2<1>},
    {42, "Q2_0", 64, 18, DType::kInt4, in_f16(64), q1_or_q2<2>},
    {43, "F8_E4M3", 1, 1, DType::kFp8},
};

}  // namespace

const GgmlType* find_ggml_type(uint32_t id) {
  const GgmlType* found = std::ranges::find(kTypes, id, &GgmlType::id);
  return found != std::end(kTypes) ? found : nullptr;
}

const GgmlType& ggml_type_named(std::string_view name) {
  return *std::ranges::find(kTypes, name, &GgmlType::name);
}

}  // namespace sluice::gguf
