#pragma once

#include "backend/cuda/context.h"

namespace sluice::cuda {

DeviceRates measure_rates(const Context& context);

}  // namespace sluice::cuda
