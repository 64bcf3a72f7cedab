#include "diagnostics/selftest.h"

#include "backend/devices.h"
#include "backend/reference/reference_backend.h"
#include "base/text.h"
#include "diagnostics/op_cases.h"
#include "sluice/error.h"

namespace sluice {

SelftestReport run_selftest(const EngineOptions& options) {
  const Plan plan = plan_without_model(find_device(options.device), options, kOpCaseLimits);
  const DeviceProfile& device = plan.device.profile;
  SelftestReport report;
  report.device = concat(device.name, " (", plan.device.isa, ')');
  report.facts = concat("Device: ", report.device, "; ", plan.device.reason,
                        "\nFree memory: ", format_bytes(plan.device.available_bytes));
  if (!plan.device.operators.empty()) report.facts += "\nOperators: " + plan.device.operators;
  for (const std::string& warning : plan.warnings) report.facts += "\nWarning: " + warning;
  check_can_run(plan);
  for (const OpCase& op : op_cases(device)) {
    OpCheck check = {.name = op.name, .error = 0, .limit = op.limit, .failure = {}};
    try {
      check.error = worst_row_error(op.run(make_backend(plan)),
                                    op.run(reference::make_backend(kOpCaseLimits)));
    } catch (const DeviceError& error) {
      check.failure = error.what();
    }
    report.checks.push_back(std::move(check));
  }
  return report;
}

}  // namespace sluice
