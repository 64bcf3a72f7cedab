#include "core/machine.h"

#include <cctype>
#include <cinttypes>
#include <cstdlib>
#include <string_view>

namespace stand_in {

int64_t setting(const char* variable, int64_t fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::isdigit(*value) ? std::strtoll(value, nullptr, 10) : fallback;
}

bool asked_to_fail(const std::string& name) {
  const char* names = std::getenv("CANN_STAND_IN_FAIL");
  return names != nullptr && text(",%s,", names).find(',' + name + ',') != std::string::npos;
}

void fail_if_asked(const std::string& name, Status status) {
  if (asked_to_fail(name)) fail(status, "failing, as CANN_STAND_IN_FAIL asks");
}

const char* soc_name() {
  const char* name = std::getenv("CANN_STAND_IN_SOC");
  return name != nullptr ? name : "Ascend910_9391";
}

Chip chip() {
  const std::string_view name = soc_name();
  if (name.starts_with("Ascend950")) return Chip::kA5;
  return name.starts_with("Ascend910_93") ? Chip::kA3 : Chip::kA2;
}

int64_t device_memory_bytes() { return setting("CANN_STAND_IN_MEMORY_MIB", 16384) * kMebibyte; }

int64_t cube_cores() { return setting("CANN_STAND_IN_CUBE_CORES", 2); }

bool is_release_9_2() {
  const char* release = std::getenv("CANN_STAND_IN_RELEASE");
  return release != nullptr && std::string_view(release) == "9.2";
}

std::vector<int> visible_devices() {
  const int64_t installed = setting("CANN_STAND_IN_DEVICES", 8);
  const char* list = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  std::vector<int> devices;
  if (list == nullptr) {
    for (int device = 0; device < installed; ++device) devices.push_back(device);
    return devices;
  }
  // The list ends at the first thing that is not an installed device, and must ascend.
  while (std::isdigit(*list)) {
    char* end = nullptr;
    const int64_t device = std::strtoll(list, &end, 10);
    if (device >= installed) break;
    if (!devices.empty() && device <= devices.back()) return {};
    devices.push_back(static_cast<int>(device));
    if (*end != ',') break;
    list = end + 1;
  }
  return devices;
}

int physical_device(int64_t logical) {
  const std::vector<int> devices = visible_devices();
  if (logical < 0 || logical >= std::ssize(devices))
    fail(kRuntimeInvalidDevice, "no device %" PRId64 " among %zu", logical, devices.size());
  return devices[logical];
}

int& thread_device() {
  thread_local int device = kNoDevice;
  return device;
}

int current_device() {
  if (thread_device() == kNoDevice) fail(kRuntimeNoContext, "this thread has set no device");
  return thread_device();
}

}  // namespace stand_in
