#include "backend/devices.h"

#include <charconv>
#include <cstdlib>

#include "backend/ascend/ascend_backend.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/plugin.h"
#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

Device best_device() {
  Device cpu = cpu::find_device();
  cpu.choice =
      "auto takes the CPU; cuda and ascend are not yet proven on their hardware, so they must be "
      "asked for";
  return cpu;
}

Device imagined_h100() {
  return {.capabilities = cuda_capabilities(),
          .isa = "sm90",
          .reason = "an H100 with 80 GB is assumed",
          .host_cpus = usable_cpus(),
          .available_bytes = 79LL << 30,
          .total_bytes = 79LL << 30,
          .present = false};
}

// A whole number from the environment, up to 65535.
int from_environment(const char* name, int lowest, int fallback) {
  const char* variable = std::getenv(name);
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return fallback;
  uint16_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= lowest) return value;
  throw PlanError(
      concat(name, " is \"", text, "\"; it must be a whole number from ", lowest, " to 65535"));
}

Device with_hccl_window(Device device) {
  int64_t& bytes = device.capabilities.exchange.window_bytes;
  bytes = int64_t{from_environment("HCCL_BUFFSIZE", 1, static_cast<int>(bytes >> 20))} << 20;
  return device;
}

Device imagined_ascend(std::string_view soc_name, int gibibytes) {
  Device device = ascend_device(soc_name);
  device.reason = concat(soc_name.empty() ? "a chip that cannot be identified" : soc_name, " with ",
                         gibibytes, " GiB is assumed");
  device.host_cpus = usable_cpus();
  device.available_bytes = device.total_bytes = int64_t{gibibytes} << 30;
  device.present = false;
  device.operators = "CANN's and vllm-ascend's are assumed";
  return with_hccl_window(device);
}

}  // namespace

Device find_device(const std::string& name, int rank) {
  if (name == "auto") return best_device();
  if (name == "cpu") return cpu::find_device();
  const auto accelerator = [&] {
    // The workers that mpirun's only process starts inherit its variables.
    if (from_environment("OMPI_COMM_WORLD_SIZE", 1, 0) == 1) return rank;
    return from_environment("OMPI_COMM_WORLD_LOCAL_RANK", 0, rank);
  };
  if (name == "cuda") return open_plugin(name).find_device(accelerator());
  if (name == "cuda:sm90") return imagined_h100();
  if (name == "ascend:a2") return imagined_ascend("Ascend910B", 64);
  if (name == "ascend:a3") return imagined_ascend("Ascend910_93", 64);
  if (name == "ascend:a5") return imagined_ascend("Ascend950", 96);
  if (name == "ascend:310p") return imagined_ascend("Ascend310P", 44);
  if (name == "ascend:unknown") return imagined_ascend("", 32);
  if (name == "ascend") return with_hccl_window(ascend::find_device(accelerator()));
  throw PlanError(
      concat("device is \"", name,
             "\"; it must be auto, cpu, cuda or ascend, or for a plan cuda:sm90, ascend:a2, "
             "ascend:a3, ascend:a5, ascend:310p or ascend:unknown"));
}

void check_can_run(const Plan& plan) {
  const std::string& name = plan.device.capabilities.name;
  if (!plan.device.present) {
    throw PlanError(
        concat("device ", name, ':', plan.device.isa, " is only for plans; to run, use ", name));
  }
  if (plan.device.isa == "310p") {
    throw PlanError("the 310P lacks the operators that the ascend back end uses; use --device cpu");
  }
}

std::unique_ptr<Backend> make_backend(const Plan& plan, Transport* transport) {
  check_can_run(plan);
  const std::string& name = plan.device.capabilities.name;
  if (name == "ascend") return ascend::make_backend(plan, transport);
  return name == "cpu" ? cpu::make_backend(plan, transport)
                       : open_plugin(name).make_backend(plan, transport);
}

}  // namespace sluice
