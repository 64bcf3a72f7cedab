#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

enum class DType { kBf16, kF16, kF32, kInt8 };
inline constexpr int kDTypeCount = 4;

std::string_view dtype_name(DType dtype);

constexpr int dtype_bytes(DType dtype) {
  return dtype == DType::kInt8 ? 1 : dtype == DType::kF32 ? 4 : 2;
}

void to_floats(DType dtype, const void* values, int64_t count, float* out);

// A row whose largest magnitude is below this quantises to zeros; 127 over it could overflow.
inline constexpr float kSmallestInt8Peak = 1e-30F;

// The one INT8 rule, for weights and activations: codes = RNE(x * (127 / peak)), and the returned
// scale is peak / 127. A row that is not finite gives zeros and a NaN scale.
float quantize_int8(const float* row, int count, int8_t* codes);

}  // namespace sluice
