#pragma once

// The runtime's C++ overloads, and the built-in functions of device code.

#include <functional>

#include "cuda_runtime_api.h"
#include "device_functions.h"

namespace sluice::emulation {

// `thread_body` is what each thread of the grid runs.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread_body);

}  // namespace sluice::emulation

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const auto launch_with = [&](Parameters... values) {
    return sluice::emulation::launch(*config, reinterpret_cast<const void*>(kernel),
                                     [=] { kernel(values...); });
  };
  return launch_with(arguments...);
}

template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute attribute,
                                 int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <typename T>
cudaError_t cudaMalloc(T** pointer, size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(pointer), bytes);
}

template <typename T>
cudaError_t cudaMallocHost(T** pointer, size_t bytes) {
  return cudaMallocHost(reinterpret_cast<void**>(pointer), bytes);
}
