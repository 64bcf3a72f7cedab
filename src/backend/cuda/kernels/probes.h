#pragma once

#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

// Whether the driver chose the sm_90a code. Throws DeviceError if it can load none.
bool runs_hopper_code();

// Loops that do nothing else, to time. `sink` keeps their work from being optimised away.

void fill_with_noise(const Gpu& gpu, void* memory, int64_t bytes);
void read_memory(const Gpu& gpu, const void* memory, int64_t bytes, float* sink);

// Returns how many operations it does, a multiply-add counting for two.
double multiply_tiles(const Gpu& gpu, bool int8, float* sink);

}  // namespace sluice::cuda
