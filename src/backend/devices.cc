#include "backend/devices.h"

#include <strings.h>

#include <algorithm>
#include <array>

#include "backend/ascend/ascend_backend.h"
#include "backend/ascend/profile.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/profile.h"
#include "backend/plugin.h"
#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

struct DeviceKind {
  std::string_view name;
  Device (*find_device)(int index, bool custom_kernels);
  Backend (*make_backend)(const Plan& plan, Transport* transport);
  // What NAME:MODEL can name for a plan. Their memory is all free.
  std::vector<Device> (*assumed_devices)();
  void (*run_rank_trial)(Device& device, Transport& transport) = nullptr;
};

// Every back end. No code outside their own folders and this table tells them apart by name.
constexpr std::array<DeviceKind, 3> kDeviceKinds = {{
    {"cpu", [](int, bool) { return cpu::find_device(); }, cpu::make_backend,
     [] { return std::vector<Device>(); }},
    {"cuda", [](int index, bool) { return open_plugin("cuda").find_device(index); },
     [](const Plan& plan, Transport* transport) {
       return open_plugin("cuda").make_backend(plan, transport);
     },
     cuda::assumed_devices},
    {"ascend", ascend::find_device, ascend::make_backend, ascend::assumed_devices,
     ascend::run_rank_trial},
}};

int accelerator_index(int rank) {
  // The workers that mpirun's only process starts inherit its variables.
  if (number_from_environment("OMPI_COMM_WORLD_SIZE", 1, 0) == 1) return rank;
  return number_from_environment("OMPI_COMM_WORLD_LOCAL_RANK", 0, rank);
}

}  // namespace

Device with_host(Device device) {
  if (!device.profile.uses_host_memory) device.host = std::make_shared<Device>(cpu::find_device());
  return device;
}

Device find_device(const std::string& name, int rank, bool custom_kernels) {
  if (name == "auto") {
    Device cpu = cpu::find_device();
    cpu.choice =
        "auto takes the CPU; cuda and ascend are not yet proven on their hardware, so they must be "
        "asked for";
    return cpu;
  }
  std::vector<std::string> runnable = {"auto"};
  std::vector<std::string> assumed;
  for (const DeviceKind& kind : kDeviceKinds) {
    if (name == kind.name)
      return with_host(kind.find_device(accelerator_index(rank), custom_kernels));
    runnable.emplace_back(kind.name);
    for (Device& device : kind.assumed_devices()) {
      if (device.refusal.empty()) assumed.push_back(concat(kind.name, ':', device.models.front()));
      const auto is_meant = [&](const std::string& model) {
        return strcasecmp(name.c_str(), concat(kind.name, ':', model).c_str()) == 0;
      };
      if (std::ranges::none_of(device.models, is_meant)) continue;
      if (!device.refusal.empty())
        throw PlanError(concat("sluice cannot run on ", name, ": ", device.refusal));
      if (!device.cannot_run.empty())
        device.warnings.push_back("sluice cannot run here: " + device.cannot_run);
      device.refusal = device.cannot_run;
      device.host_cpus = usable_cpus();
      device.available_bytes = device.total_bytes;
      device.cannot_run = concat("device ", name, " is only for plans; to run, use ", kind.name);
      return with_host(device);
    }
  }
  throw PlanError(concat("device is \"", name, "\"; it must be one of ", join(runnable),
                         ", or for a plan ", join(assumed)));
}

Device find_target(const EngineOptions& options) {
  Device device = find_device(options.device, 0, options.custom_kernels);
  const auto bytes_of = [&](const char* option, const std::string& text) {
    const std::optional<int64_t> bytes = parse_bytes(text);
    if (bytes.value_or(0) <= 0)
      throw PlanError(
          concat(option, " is \"", text, "\"; expected a size such as 256GiB or 400GB"));
    device.cannot_run = concat(option, " is only for plans");
    return bytes.value_or(0);
  };
  if (options.device_memory) {
    device.available_bytes = device.total_bytes = bytes_of("device_memory", *options.device_memory);
    device.numa_nodes = 1;
    device.visible = kAnySize;
  }
  if (options.device_bandwidth) {
    const std::string& text = *options.device_bandwidth;
    device.bytes_per_second = bytes_of("device_bandwidth", text.substr(0, text.rfind("/s")));
  }
  return device;
}

void run_rank_trial(Device& device, Transport& transport) {
  std::ranges::find(kDeviceKinds, device.profile.name, &DeviceKind::name)
      ->run_rank_trial(device, transport);
}

void check_can_run(const Plan& plan) {
  if (!plan.device.cannot_run.empty()) throw PlanError(plan.device.cannot_run);
}

Backend make_backends(Plan plan, FunctionRef<Backend(const Plan&)> make_own) {
  if (!plan.offload.on_cpu) return make_own(plan);
  Plan experts = plan;
  experts.device = plan.expert_device();
  plan.moe.reset();
  Backend backend = make_own(plan);
  backend.host = std::make_unique<Backend>(cpu::make_backend(experts, nullptr));
  return backend;
}

Backend make_backend(const Plan& plan, Transport* transport) {
  check_can_run(plan);
  const DeviceKind& kind =
      *std::ranges::find(kDeviceKinds, plan.device.profile.name, &DeviceKind::name);
  return make_backends(plan, [&](const Plan& own) { return kind.make_backend(own, transport); });
}

}  // namespace sluice
