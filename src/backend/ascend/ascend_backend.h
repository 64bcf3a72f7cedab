#pragma once

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/plan.h"

namespace sluice::ascend {

// The visible NPU with this index. Throws DeviceError if CANN or that NPU is missing.
Device find_device(int index, bool custom_kernels);
void run_rank_trial(Device& device, Transport& transport);

Backend make_backend(const Plan& plan, Transport* transport);

}  // namespace sluice::ascend
