#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

Device find_device(const std::string& name) {
  if (name == "auto" || name == "cpu") return cpu::find_device();
  throw PlanError(concat("device is \"", name, "\"; it must be auto or cpu"));
}

std::unique_ptr<Backend> make_backend(const Plan& plan) { return cpu::make_backend(plan); }

}  // namespace sluice
