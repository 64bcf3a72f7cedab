#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "vector_types.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
struct __nv_bfloat16 {
  uint16_t bits;
};

struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {sluice::float_to_bf16(value)}; }
inline float __bfloat162float(__nv_bfloat16 value) { return sluice::bf16_to_float(value.bits); }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {__float2bfloat16_rn(low), __float2bfloat16_rn(high)};
}
// NOLINTEND(bugprone-reserved-identifier)
