#include "base/scaling.h"

#include <algorithm>
#include <cstring>

#include "base/dtype.h"

namespace sluice {

void decode_scales(ScaleType type, const void* stored, int64_t count, float* out) {
  switch (type) {
    case ScaleType::kF32:
      return to_floats(DType::kF32, stored, count, out);
    case ScaleType::kBf16:
      return to_floats(DType::kBf16, stored, count, out);
    case ScaleType::kF16:
      return to_floats(DType::kF16, stored, count, out);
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
  }
}

}  // namespace sluice
