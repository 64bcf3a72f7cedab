#pragma once

#include <string>
#include <vector>

#include "sluice/options.h"

namespace sluice {

struct OpCheck {
  std::string name;  // the op and its case
  double error = 0;  // the worst row's relative L2 distance from the reference
  double limit = 0;

  bool passed() const { return error <= limit; }
};

struct SelftestReport {
  std::string device;  // with its instruction set or model
  std::vector<OpCheck> checks;
};

// Runs every op of the Backend interface on the device and on the reference, and compares them.
SelftestReport run_selftest(const EngineOptions& options);

}  // namespace sluice
