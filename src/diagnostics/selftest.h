#pragma once

#include <string>
#include <vector>

#include "sluice/options.h"

namespace sluice {

struct OpCheck {
  std::string name;  // the op and its case
  double error = 0;  // the worst row's relative L2 distance from the reference
  double limit = 0;
  std::string failure;  // what the device said, if it could not run the case

  bool passed() const { return failure.empty() && error <= limit; }
};

struct SelftestReport {
  std::string device;  // with its instruction set or model
  std::string facts;   // lines about the device and its software, for a bug report
  std::vector<OpCheck> checks;
};

// Runs every op of the Backend interface on the device and on the reference, and compares them.
// With `ep_size`, it also runs a small model on that many ranks by each MoE path.
SelftestReport run_selftest(const EngineOptions& options);

}  // namespace sluice
