#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

// From kInt8 on, a value is a code times a scale. 4-bit codes stand two to a byte, the first low.
enum class DType {
  kBf16,
  kF16,
  kF32,
  kInt8,
  kFp8,   // E4M3
  kInt4,  // the code plus 8
  kW4a8,  // the same weights, for inputs in per-token INT8
  kFp4,   // E2M1
};

std::string_view dtype_name(DType dtype);

constexpr bool is_quantized(DType dtype) { return dtype >= DType::kInt8; }
constexpr bool is_4_bit(DType dtype) { return dtype >= DType::kInt4; }
// Whether its matrices take each row of inputs as `quantize_int8` gives it.
constexpr bool takes_int8_rows(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kW4a8;
}

// Not for 4-bit types.
constexpr int dtype_bytes(DType dtype) {
  return is_quantized(dtype) ? 1 : dtype == DType::kF32 ? 4 : 2;
}

constexpr int64_t row_bytes(DType dtype, int64_t cols) {
  return is_4_bit(dtype) ? (cols + 1) / 2 : cols * dtype_bytes(dtype);
}

// Codes come out without their scales.
void to_floats(DType dtype, const void* values, int64_t count, float* out);

// A row whose largest magnitude is below this quantises to zeros; 127 over it could overflow.
inline constexpr float kSmallestInt8Peak = 1e-30F;

// The one INT8 rule, for weights and activations: codes = RNE(x * (127 / peak)), and the returned
// scale is peak / 127. A row that is not finite gives zeros and a NaN scale.
float quantize_int8(const float* row, int count, int8_t* codes);

}  // namespace sluice
