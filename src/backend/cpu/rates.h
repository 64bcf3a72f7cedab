#pragma once

#include "backend/cpu/context.h"

namespace sluice::cpu {

DeviceRates measure_rates(Context& context);

}  // namespace sluice::cpu
