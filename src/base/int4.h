#pragma once

#include <cstdint>

#include "base/scaling.h"

namespace sluice {

inline constexpr Scaling kInt4Scaling = {.group = kScaleBlock, .type = ScaleType::kBf16};

// Rounds a row to codes from -8 to 7, laid out as DType::kInt4, with `kInt4Scaling`. Each group
// takes the best of eight positive scales by squared error, most of which clip its extremes.
// Returns whether the row was finite.
bool quantize_int4(const float* row, int cols, uint8_t* codes, float* scales);

}  // namespace sluice
