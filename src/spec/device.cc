#include "spec/device.h"

#include <algorithm>
#include <bit>

#include "base/numbers.h"

namespace sluice {

bool DeviceProfile::takes(DType format) const {
  return std::ranges::count(weight_formats, format) > 0;
}

DType DeviceProfile::half_dtype() const { return takes(DType::kBf16) ? DType::kBf16 : DType::kF16; }

int DeviceProfile::stored_head_dim(int head_dim) const {
  if (min_head_dim == 0) return round_up(head_dim, head_dim_granule);
  return std::max(min_head_dim, static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim))));
}

}  // namespace sluice
