#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "plan/plan.h"

namespace sluice {

// What some steps did, summed over them.
struct Work {
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t sequences = 0;
  int64_t keys_attended = 0;  // by every row
  int64_t keys_read = 0;      // once per sequence
  int64_t experts_hit = 0;    // over all MoE layers
};

// The least time that the work could take: the longer of its arithmetic at the device's best rates
// and of reading, once a step, the weights, keys and state that it used. Only matrix products, the
// delta rule and attention are counted.
double least_seconds(const Work& work, const ModelSpec& spec, const Plan& plan,
                     const DeviceRates& rates);

}  // namespace sluice
