#pragma once

// What the program that started this process, if any, means for an engine.

#include "sluice/options.h"

namespace sluice {

// Whether this process is one of several that Open MPI's mpirun started, and joins them in one
// engine. With an `ep_size` of 1 it never is. Otherwise, throws PlanError if another launcher
// started several, or if `ep_size` is not their number.
bool joins_mpirun(const EngineOptions& options);

// This process's rank in its engine: 0 unless it `joins_mpirun`, and it throws as that does.
int launcher_rank(const EngineOptions& options);

}  // namespace sluice
