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

template <int kHighBits>
void decode_blocks(const uint8_t* bytes, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t* block = bytes + i / 32 * (16 + 4 * kHighBits);
    const int64_t place = i % 32;
    const int64_t bit = (place / 8 * 2 + place % 2) * kHighBits;
    const int low = block[place / 2] >> place % 2 * 4 & 0xF;
    const int high = block[16 + bit / 8 * 4 + place % 8 / 2] >> bit % 8 & ((1 << kHighBits) - 1);
    out[i] = static_cast<float>(low + 16 * high - (8 << kHighBits));
  }
}

inline __attribute__((always_inline)) void pack_nibbles(const uint8_t* __restrict codes,
                                                        int64_t count, uint8_t* __restrict out) {
  for (int64_t i = 0; i < count / 2; ++i) out[i] = (codes[2 * i] & 0xF) | codes[2 * i + 1] << 4;
}

template <int kHighBits>
inline __attribute__((always_inline)) void pack_blocks(const uint8_t* codes, int64_t count,
                                                       uint8_t* out) {
  constexpr uint64_t kMask = 0x0101010101010101 * ((1 << kHighBits) - 1);
  for (const uint8_t* const end = codes + count; codes < end;) {
    pack_nibbles(codes, 32, out);
    out += 16;
    for (int word = 0; word < kHighBits; ++word) {
      uint64_t bits = 0;
      for (int shift = 0; shift < 8; shift += 2 * kHighBits, codes += 8) {
        uint64_t eight = 0;
        std::memcpy(&eight, codes, sizeof(eight));
        bits |= (eight >> 4 & kMask) << shift;
      }
      bits |= bits >> (8 - kHighBits);  // each odd byte joins the even one before it
      for (int byte = 0; byte < 4; ++byte) *out++ = static_cast<uint8_t>(bits >> 16 * byte);
    }
  }
}

}  // namespace

std::string_view dtype_name(DType dtype) {
  constexpr std::array kNames = {"bf16", "f16", "f32", "int8", "fp8", "grouped_int8", "int6", "int5", "int4", "w4a8", "fp4", "lut4"};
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
      decode_blocks<2>(bytes, count, out);
      break;
    case DType::kInt5:
      decode_blocks<1>(bytes, count, out);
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
  if (dtype == DType::kInt5) return pack_blocks<1>(codes, count, out);
  if (dtype == DType::kInt6) return pack_blocks<2>(codes, count, out);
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
