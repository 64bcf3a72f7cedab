#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/cpu/kernels/kernels.h"

namespace sluice::cpu {

struct Isa {
  std::string_view name;
  const Kernels* kernels = nullptr;
  bool supported = false;  // by this CPU
  std::string_view needs;
};

// Every instruction set of this build, the best first.
std::vector<Isa> known_isas();

// Throws PlanError if the name is unknown or the CPU lacks the set.
Isa isa_named(std::string_view name);

}  // namespace sluice::cpu
