#include "base/scaling.h"

#include <algorithm>
#include <cstring>

namespace sluice {

void decode_scales(ScaleType type, const void* stored, int64_t count, float* out) {
  switch (type) {
    case ScaleType::kF32:
      return to_floats(DType::kF32, stored, count, out);
    case ScaleType::kBf16:
      return to_floats(DType::kBf16, stored, count, out);
    case ScaleType::kF16:
      return to_floats(DType::kF16, stored, count, out);
    case ScaleType::kE4m3:
      return to_floats(DType::kFp8, stored, count, out);
    case ScaleType::kInt8:
      return to_floats(DType::kInt8, stored, count, out);
    case ScaleType::kE8m0:
      // Code 0 is 2^-127, which is subnormal. Code 255, a NaN, comes out as infinity.
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t code = static_cast<const uint8_t*>(stored)[i];
        out[i] = std::max(std::bit_cast<float>(code << 23), 0x1p-127F);
      }
  }
}

void encode_scales(ScaleType type, const float* scales, int64_t count, void* out) {
  const auto bits = [](float scale) { return std::bit_cast<uint32_t>(scale); };
  switch (type) {
    case ScaleType::kF32:
      std::memcpy(out, scales, count * sizeof(float));
      break;
    case ScaleType::kBf16:
      std::transform(scales, scales + count, static_cast<uint16_t*>(out),
                     [&](float scale) { return static_cast<uint16_t>(bits(scale) >> 16); });
      break;
    case ScaleType::kF16:
      std::transform(scales, scales + count, static_cast<uint16_t*>(out), truncate_to_f16);
      break;
    case ScaleType::kE8m0:
      std::transform(scales, scales + count, static_cast<uint8_t*>(out),
                     [&](float scale) { return static_cast<uint8_t>(bits(scale) >> 23); });
      break;
    case ScaleType::kE4m3:
      // Over 256, it has the bits of an F16 whose highest bit of exponent is clear.
      std::transform(scales, scales + count, static_cast<uint8_t*>(out), [](float scale) {
        const uint16_t half = truncate_to_f16(scale / 256);
        return static_cast<uint8_t>((half >> 8 & 0x80) | (half >> 7 & 0x7F));
      });
      break;
    case ScaleType::kInt8:
      std::transform(scales, scales + count, static_cast<int8_t*>(out),
                     [](float scale) { return static_cast<int8_t>(scale); });
      break;
  }
}

void apply_scales(DType dtype, const Scaling& scaling, const float* scales, int cols, float* row) {
  if (dtype == DType::kLut4) {
    for (int i = 0; i < cols; ++i) row[i] = (*scaling.codebook)[static_cast<int>(row[i])];
  }
  const bool has_mins = scaling.offsets == Offsets::kMins;
  const int group = scaling.group > 0 ? scaling.group : cols;
  const int subgroup = scaling.subgroup > 0 ? scaling.subgroup : group;
  for (int first = 0; first < cols; first += subgroup) {
    const float* own = scales + first / group * scaling.per_group();
    float scale = own[0];
    float min = has_mins ? own[1] : 0;
    if (scaling.subgroup > 0) {
      const float* multipliers = own + (1 + first % group / subgroup) * scaling.per_subgroup();
      scale *= multipliers[0];
      if (has_mins) min *= multipliers[1];
    }
    const float zero_point = scaling.offsets == Offsets::kZeroPoints ? own[1]
                             : has_mins ? static_cast<float>(-code_offset(dtype))
                                        : 0;
    const int end = std::min(cols, first + subgroup);
    for (int i = first; i < end; ++i) row[i] = (row[i] - zero_point) * scale - min;
  }
}

}  // namespace sluice
