#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"
#include "plan/plan.h"
#include "spec/device.h"

namespace sluice {

// The device that the `device` option means on this machine. Throws PlanError if there is none.
Device find_device(const std::string& name);

// Uses the plan's device, threads, limits and state dtypes.
std::unique_ptr<Backend> make_backend(const Plan& plan);

}  // namespace sluice
