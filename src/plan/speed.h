#pragma once

#include "plan/plan.h"

namespace sluice {

// Sets `bytes_per_token`, which with the device's bandwidth bounds the speed of decoding.
void plan_speed(const ModelSpec& spec, Plan& plan);

}  // namespace sluice
