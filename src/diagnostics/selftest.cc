#include "diagnostics/selftest.h"

#include "backend/devices.h"
#include "backend/reference/reference_backend.h"
#include "base/text.h"
#include "diagnostics/op_cases.h"

namespace sluice {

SelftestReport run_selftest(const EngineOptions& options) {
  const Plan plan = plan_without_model(find_device(options.device), options, kOpCaseLimits);
  const Capabilities& device = plan.device.capabilities;
  SelftestReport report = {.device = concat(device.name, " (", plan.device.isa, ')'), .checks = {}};
  for (const OpCase& op : op_cases(device)) {
    const double error =
        worst_row_error(op.run(*make_backend(plan)), op.run(*reference::make_backend()));
    report.checks.push_back({op.name, error, op.limit});
  }
  return report;
}

}  // namespace sluice
