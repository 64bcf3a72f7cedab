#pragma once

#include "backend/ascend/context.h"
#include "backend/backend.h"

namespace sluice::ascend {

// Times a large copy and large matrix products.
DeviceRates measure_rates(Context& context);

}  // namespace sluice::ascend
