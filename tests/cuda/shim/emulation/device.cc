#include "emulation/device.h"

#include <cstdio>
#include <utility>

namespace sluice::emulation {
namespace {

Architecture emulated = kHopper;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string last_message;

}  // namespace

void emulate(const Architecture& chosen) { emulated = chosen; }

const Architecture& architecture() { return emulated; }

cudaError_t fail(cudaError_t error, std::string message) {
  last_message = std::move(message);
  return last_error = error;
}

}  // namespace sluice::emulation

namespace emulation = sluice::emulation;

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : emulation::last_message.c_str();
}

cudaError_t cudaGetLastError() { return std::exchange(emulation::last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : emulation::fail(cudaErrorInvalidValue, "no such device");
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const emulation::Architecture& architecture = emulation::architecture();
  *properties = {.name = {},
                 .major = architecture.major,
                 .minor = architecture.minor,
                 .multiProcessorCount = 3,
                 .l2CacheSize = 1 << 20,
                 .totalGlobalMem = emulation::kDeviceBytes,
                 .sharedMemPerBlockOptin = architecture.shared_bytes_per_block,
                 .sharedMemPerMultiprocessor = architecture.shared_bytes_per_block + 1024};
  std::snprintf(properties->name, sizeof(properties->name), "emulated %s", architecture.name);
  return cudaSetDevice(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  const cudaError_t status = cudaGetDeviceProperties(&properties, device);
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = properties.multiProcessorCount;
      break;
    case cudaDevAttrComputeCapabilityMajor:
      *value = properties.major;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = properties.minor;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = static_cast<int>(properties.sharedMemPerBlockOptin);
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = static_cast<int>(properties.sharedMemPerMultiprocessor);
      break;
    case cudaDevAttrL2CacheSize:
      *value = properties.l2CacheSize;
      break;
  }
  return status;
}
