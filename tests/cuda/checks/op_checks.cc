#include "backend/reference/reference_backend.h"
#include "base/text.h"
#include "checks/checks.h"
#include "diagnostics/op_cases.h"
#include "sluice/error.h"

namespace sluice::checks {

void check_ops(const Target& target, const std::string& filter, const Report& report) {
  const Plan plan = plan_without_model(target.device, {}, kOpCaseLimits);
  for (const OpCase& op : op_cases(target.device.profile)) {
    if (op.name.find(filter) == std::string::npos) continue;
    try {
      const double error = worst_row_error(op.run(target.make_backend(plan)),
                                           op.run(reference::make_backend(kOpCaseLimits)));
      report({op.name, error <= op.limit, concat("error ", error, ", limit ", op.limit)});
    } catch (const Error& error) {
      report({op.name, false, error.what()});
    }
  }
}

}  // namespace sluice::checks
