#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace sluice {

// What a kind of device can do, and the sizes that suit it.
struct Capabilities {
  std::string name;
  std::vector<DType> weight_formats;  // those that its matrix kernels take
  DType kv_dtype = DType::kBf16;
  DType conv_dtype = DType::kF32;
  int activation_bytes = 4;  // per value between ops
  int default_batched_tokens = 0;
  int default_sequences = 0;
};

// One real device, as found on this machine.
struct Device {
  Capabilities capabilities;
  std::string isa;  // the kernels that will run
  std::string reason;
  int host_cpus = 1;
  int64_t available_bytes = 0;
};

Capabilities cpu_capabilities();

}  // namespace sluice
