#pragma once

#include <string>

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/plan.h"
#include "sluice/export.h"

namespace sluice {

// A back end in a library of its own, which exports one of these as `sluice_plugin`. That way an
// install works on a machine without the device's runtime.
struct Plugin {
  const char* version;
  Device (*find_device)(int index);
  Backend (*make_backend)(const Plan& plan, Transport* transport);
};

// Opens libsluice_<name>.so, which lies beside the engine, for good. Throws DeviceError if it
// cannot.
const Plugin& open_plugin(const std::string& name);

}  // namespace sluice
