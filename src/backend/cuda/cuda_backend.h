#pragma once

#include <memory>

#include "backend/backend.h"
#include "plan/plan.h"

namespace sluice::cuda {

// The first visible GPU. Throws DeviceError, with the cause, if there is none that can be used.
Device find_device();

std::unique_ptr<Backend> make_backend(const Plan& plan);

}  // namespace sluice::cuda
