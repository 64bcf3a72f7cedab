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

}  // namespace

std::string_view dtype_name(DType dtype) {
  constexpr std::array kNames = {"bf16", "f16", "f32", "int8", "fp8", "int4", "w4a8", "fp4"};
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
      std::copy_n(static_cast<const int8_t*>(values), count, out);
      break;
    case DType::kFp8:
      for (int64_t i = 0; i < count; ++i) out[i] = kE4m3[bytes[i]];
      break;
    case DType::kInt4:
    case DType::kW4a8:
      decode_nibbles(bytes, count, out, [](int code) { return static_cast<float>(code - 8); });
      break;
    case DType::kFp4:
      decode_nibbles(bytes, count, out, [](int code) { return kE2m1[code]; });
      break;
  }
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
