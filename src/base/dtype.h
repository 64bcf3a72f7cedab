#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

// From kInt8 on, a value is a code, which the matrix's `Scaling` makes a weight.
//
// Narrow codes are laid out so that the kernels unpack them cheaply:
// - 4-bit codes stand two to a byte, the first low.
// - 32 5-bit codes are their low bits in that way, and then four bytes. From its lowest bit up,
// byte b
//   has the fifth bits of codes 2b and 2b + 1 of each eight.
// - 16 6-bit codes are 12 bytes, whose low bits are the first 12 codes. The top bits of bytes b,
//   b + 4 and b + 8 make code 12 + b, lowest first.
enum class DType {
  kBf16,
  kF16,
  kF32,
  kInt8,         // with a scale per row, for inputs in per-token INT8
  kFp8,          // E4M3
  kGroupedInt8,  // for inputs with a scale per block, like all that follow
  kInt6,         // the code plus 32
  kInt5,         // the code plus 16
  kInt4,         // the code plus 8
  kW4a8,         // the same weights, but every block of inputs has its token's scale
  kFp4,          // E2M1
  kLut4,         // an index into `Scaling::codebook`
};

std::string_view dtype_name(DType dtype);

constexpr bool is_quantized(DType dtype) { return dtype >= DType::kInt8; }
constexpr bool is_4_bit(DType dtype) { return dtype >= DType::kInt4; }
constexpr bool takes_int8_blocks(DType dtype) { return dtype >= DType::kGroupedInt8; }
// Whether its matrices take each row of inputs as `quantize_int8` gives it.
constexpr bool takes_int8_rows(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kW4a8;
}

// For types of whole bytes.
constexpr int dtype_bytes(DType dtype) {
  return is_quantized(dtype) ? 1 : dtype == DType::kF32 ? 4 : 2;
}

constexpr int dtype_bits(DType dtype) {
  if (is_4_bit(dtype)) return 4;
  return dtype == DType::kInt5 ? 5 : dtype == DType::kInt6 ? 6 : 8 * dtype_bytes(dtype);
}

// What is added to a signed integer code to make it unsigned.
constexpr int code_offset(DType dtype) { return 1 << (dtype_bits(dtype) - 1); }

constexpr int64_t row_bytes(DType dtype, int64_t cols) {
  if (dtype == DType::kInt5 || dtype == DType::kInt6) cols = (cols + 31) / 32 * 32;
  return (cols * dtype_bits(dtype) + 7) / 8;
}

// Codes come out without their scales.
void to_floats(DType dtype, const void* values, int64_t count, float* out);

// Lays out codes that have a byte each, with their offset added unless they have 8 bits. `count` is
// a multiple of 32.
void pack_codes(DType dtype, const uint8_t* codes, int64_t count, uint8_t* out);

// A row whose largest magnitude is below this quantises to zeros; 127 over it could overflow.
inline constexpr float kSmallestInt8Peak = 1e-30F;

// The one INT8 rule, for weights and activations: codes = RNE(x * (127 / peak)), and the returned
// scale is peak / 127. A row that is not finite gives zeros and a NaN scale.
float quantize_int8(const float* row, int count, int8_t* codes);

}  // namespace sluice
