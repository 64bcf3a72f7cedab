#pragma once

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/plan.h"

namespace sluice::cuda {

// One of the visible GPUs, which becomes the calling thread's. Throws DeviceError, with the cause,
// if there is none that can be used.
Device find_device(int index = 0);

Backend make_backend(const Plan& plan, Transport* transport = nullptr);

}  // namespace sluice::cuda
