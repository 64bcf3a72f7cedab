#pragma once

// What each chip can do. None of it needs CANN.

#include <string_view>
#include <vector>

#include "spec/device.h"

namespace sluice::ascend {

// The least with which A2 and A3 read a prompt's keys and values from the pages.
inline constexpr int kNpuPageTokens = 128;

// The NPU whose runtime reports this SoC name, such as "Ascend910B3". A name that is unknown, or
// empty because the query failed, gets only what every NPU can do.
Device describe_chip(std::string_view soc_name, bool has_dispatch_operator = true);

// For plans without an NPU.
std::vector<Device> assumed_devices();

// Whether Dispatch V2 takes its full-mesh algorithm, which has rules of its own.
inline bool uses_full_mesh(std::string_view chip) { return chip == "a2"; }

}  // namespace sluice::ascend
