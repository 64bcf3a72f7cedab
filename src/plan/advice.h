#pragma once

#include <string>

#include "base/function_ref.h"
#include "plan/plan.h"

namespace sluice {

enum class Fit { kFits, kLacksMemory, kRefused };

// For a model that lacks memory: the changes of flags with which `try_plan` finds that it fits, as
// a sentence. It is empty if there are none.
std::string advise(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options,
                   FunctionRef<Fit(const EngineOptions&)> try_plan);

}  // namespace sluice
