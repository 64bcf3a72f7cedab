#pragma once

#include <string>

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/plan.h"
#include "spec/device.h"

namespace sluice {

// The device that the `device` option means on this machine, for that rank. Throws PlanError if
// there is none, or DeviceError if its runtime is missing.
Device find_device(const std::string& name, int rank = 0, bool custom_kernels = true);

// The same for rank 0, as `device_memory` and `device_bandwidth` would have it.
Device find_target(const EngineOptions& options);

// For a device that `has_rank_trial`: tries its fused operator between all ranks, which call this
// together and reach the same verdict.
void run_rank_trial(Device& device, Transport& transport);

// Throws PlanError if the plan is only for looking at.
void check_can_run(const Plan& plan);

// Uses the plan's device, threads, limits and state dtypes. `transport` joins its ranks, if there
// are several.
Backend make_backend(const Plan& plan, Transport* transport = nullptr);

// The two halves of those, for a device that is found and made in another way.
Device with_host(Device device);
Backend make_backends(Plan plan, FunctionRef<Backend(const Plan&)> make_own);

}  // namespace sluice
