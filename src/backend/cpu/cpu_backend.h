#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels/kernels.h"
#include "base/affinity.h"
#include "comm/transport.h"
#include "plan/plan.h"
#include "spec/device.h"

namespace sluice::cpu {

// This machine's CPU, with its best instruction set unless SLUICE_CPU_ISA names another.
Device find_device();

// `transport` joins the plan's ranks, if there are several.
Backend make_backend(const Plan& plan, Transport* transport = nullptr);
Backend make_backend(const Plan& plan, const Kernels& kernels, Transport* transport = nullptr,
                     const NumaNodes& nodes = numa_nodes());

}  // namespace sluice::cpu
