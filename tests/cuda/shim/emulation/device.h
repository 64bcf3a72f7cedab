#pragma once

#include <cstddef>
#include <string>

#include "cuda_runtime_api.h"

namespace sluice::emulation {

struct Architecture {
  const char* name;
  int major;
  int minor;
  size_t shared_bytes_per_block;

  bool is_hopper() const { return major == 9; }
};

inline constexpr Architecture kAmpere = {"sm86", 8, 6, 99 << 10};
inline constexpr Architecture kHopper = {"sm90", 9, 0, 227 << 10};

inline constexpr size_t kDeviceBytes = size_t{4} << 30;

// As a float of any width, a run of these bytes is NaN.
inline constexpr int kPoison = 0xFF;

// The one device that all threads see. Change it only while nothing uses it.
void emulate(const Architecture& chosen);
const Architecture& architecture();

// Makes `error` this thread's last one, and returns it.
cudaError_t fail(cudaError_t error, std::string message);

}  // namespace sluice::emulation
