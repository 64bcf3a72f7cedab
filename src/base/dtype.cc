#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace sluice {

std::string_view dtype_name(DType dtype) {
  constexpr std::array<std::string_view, kDTypeCount> kNames = {"bf16", "f16", "f32", "int8"};
  return kNames[static_cast<int>(dtype)];
}

void to_floats(DType dtype, const void* values, int64_t count, float* out) {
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
  }
}

float quantize_int8(const float* row, int count, int8_t* codes) {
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
