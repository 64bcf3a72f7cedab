#pragma once

#include <memory>

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/plan.h"

namespace sluice::ascend {

// The visible NPU with this index. Throws DeviceError if CANN or that NPU is missing.
Device find_device(int index);

std::unique_ptr<Backend> make_backend(const Plan& plan, Transport* transport);

}  // namespace sluice::ascend
