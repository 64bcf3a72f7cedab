#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/numbers.h"
#include "base/vectors.h"

namespace sluice {
namespace {

// Every value of a float that has no infinity, by its code.
template <int kExponentBits, int kMantissaBits>
constexpr auto small_floats() {
  constexpr int kMagnitudes = 1 << (kExponentBits + kMantissaBits);
  constexpr int kOne = 1 << kMantissaBits;
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  std::array<float, 2 * kMagnitudes> values{};
  for (int code = 0; code < kMagnitudes; ++code) {
    const int exponent = code / kOne;
    const int steps = exponent == 0 ? code : (kOne + code % kOne) << (exponent - 1);
    values[code] = static_cast<float>(steps) / (kOne << (kBias - 1));
    values[kMagnitudes + code] = -values[code];
  }
  return values;
}

template <typename Decode>
void decode_nibbles(const uint8_t* bytes, int64_t count, float* out, Decode decode) {
  for (int64_t i = 0; i < count / 2; ++i) {
    out[2 * i] = decode(bytes[i] & 0xF);
    out[2 * i + 1] = decode(bytes[i] >> 4);
  }
  if (count % 2 != 0) out[count - 1] = decode(bytes[count / 2] & 0xF);
}

int int5_at(const uint8_t* bytes, int64_t index) {
  const uint8_t* block = bytes + index / 32 * 20;
  const int64_t place = index % 32;
  const int fifth = block[16 + place % 8 / 2] >> (place / 8 * 2 + place % 2) & 1;
  return (block[place / 2] >> place % 2 * 4 & 0xF) + 16 * fifth - 16;
}

int int6_at(const uint8_t* bytes, int64_t index) {
  const uint8_t* block = bytes + index / 16 * 12;
  const int64_t place = index % 16;
  if (place < 12) return (block[place] & 0x3F) - 32;
  return (block[place - 12] >> 6 | block[place - 8] >> 6 << 2 | block[place - 4] >> 6 << 4) - 32;
}

inline __attribute__((always_inline)) void pack_nibbles(const uint8_t* __restrict codes,
                                                        int64_t count, uint8_t* __restrict out) {
  for (int64_t i = 0; i < count / 2; ++i) out[i] = (codes[2 * i] & 0xF) | codes[2 * i + 1] << 4;
}

void pack_int5(const uint8_t* codes, int64_t count, uint8_t* out) {
  for (int64_t first = 0; first < count; first += 32, out += 20) {
    pack_nibbles(codes + first, 32, out);
    uint64_t eights[4];
    std::memcpy(eights, codes + first, sizeof(eights));
    uint64_t bits = 0;
    for (int i = 0; i < 4; ++i) bits |= (eights[i] >> 4 & 0x0101010101010101) << 2 * i;
    bits |= bits >> 7;  // each odd byte joins the even one before it
    for (int byte = 0; byte < 4; ++byte) out[16 + byte] = static_cast<uint8_t>(bits >> 16 * byte);
  }
}

void pack_int6(const uint8_t* codes, int64_t count, uint8_t* out) {
  for (int64_t first = 0; first < count; first += 16) {
    uint32_t words[4];
    std::memcpy(words, codes + first, sizeof(words));
    for (int i = 0; i < 3; ++i, out += 4) {
      const uint32_t word = words[i] | (words[3] << (6 - 2 * i) & 0xC0C0C0C0);
      std::memcpy(out, &word, sizeof(word));
    }
  }
}

}  // namespace

std::string_view dtype_name(DType dtype) {
  constexpr std::array kNames = {"bf16", "f16",  "f32",  "int8", "fp8", "grouped_int8",
                                 "int6", "int5", "int4", "w4a8", "fp4", "lut4"};
  return kNames[static_cast<int>(dtype)];
}

void to_floats(DType dtype, const void* values, int64_t count, float* out) {
  static constexpr auto kE4m3 = small_floats<4, 3>();  // readers refuse its two NaNs
  static constexpr auto kE2m1 = small_floats<2, 1>();
  const auto* bytes = static_cast<const uint8_t*>(values);
  const auto* halves = static_cast<const uint16_t*>(values);
  switch (dtype) {
    case DType::kBf16:
      for (int64_t i = 0; i < count; ++i) out[i] = bf16_to_float(halves[i]);
      break;
    case DType::kF16:
      for (int64_t i = 0; i < count; ++i) out[i] = f16_to_float(halves[i]);
      break;
    case DType::kF32:
      std::memcpy(out, values, count * sizeof(float));
      break;
    case DType::kInt8:
    case DType::kGroupedInt8:
      std::copy_n(static_cast<const int8_t*>(values), count, out);
      break;
    case DType::kFp8:
      for (int64_t i = 0; i < count; ++i) out[i] = kE4m3[bytes[i]];
      break;
    case DType::kInt6:
      for (int64_t i = 0; i < count; ++i) out[i] = static_cast<float>(int6_at(bytes, i));
      break;
    case DType::kInt5:
      for (int64_t i = 0; i < count; ++i) out[i] = static_cast<float>(int5_at(bytes, i));
      break;
    case DType::kInt4:
    case DType::kW4a8:
      decode_nibbles(bytes, count, out, [](int code) { return static_cast<float>(code - 8); });
      break;
    case DType::kFp4:
      decode_nibbles(bytes, count, out, [](int code) { return kE2m1[code]; });
      break;
    case DType::kLut4:
      decode_nibbles(bytes, count, out, [](int code) { return static_cast<float>(code); });
      break;
  }
}

SLUICE_ALSO_FOR_AVX2 void pack_codes(DType dtype, const uint8_t* codes, int64_t count,
                                     uint8_t* out) {
  if (is_4_bit(dtype)) return pack_nibbles(codes, count, out);
  if (dtype == DType::kInt5) return pack_int5(codes, count, out);
  if (dtype == DType::kInt6) return pack_int6(codes, count, out);
  std::memcpy(out, codes, count);
}

SLUICE_ALSO_FOR_AVX2 float quantize_int8(const float* row, int count, int8_t* codes) {
  // Magnitudes order like their bits, with infinity and NaN on top.
  int32_t peak_bits = 0;
  for (int i = 0; i < count; ++i) {
    peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(row[i]) & 0x7FFFFFFF);
  }
  const auto peak = std::bit_cast<float>(peak_bits);
  if (!std::isfinite(peak) || peak < kSmallestInt8Peak) {
    std::fill_n(codes, count, 0);
    return std::isfinite(peak) ? 0 : NAN;
  }
  const float multiplier = 127 / peak;
  for (int i = 0; i < count; ++i) {
    codes[i] = static_cast<int8_t>(std::bit_cast<int32_t>(row[i] * multiplier + kRoundingShift));
  }
  return peak / 127;
}

}  // namespace sluice
