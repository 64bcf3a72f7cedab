#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernels/kernels.h"
#include "plan/plan.h"
#include "spec/device.h"

namespace sluice::cpu {

// This machine's CPU, with its best instruction set unless SLUICE_CPU_ISA names another.
Device find_device();

std::unique_ptr<Backend> make_backend(const Plan& plan);
std::unique_ptr<Backend> make_backend(const Plan& plan, const Kernels& kernels);

}  // namespace sluice::cpu
