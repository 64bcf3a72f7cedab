#pragma once

// Stands in for the header of this name in src/, which says what each function does.

#include <cuda_runtime.h>

#include <cstdint>

namespace sluice::cuda::ptx {

bool on_hopper();

char* dynamic_shared();
uint32_t shared_address(const void* pointer);

void await_prior_kernels();
inline void let_next_kernel_start() {}

void sync_threads(int id, int threads);

void barrier_init(uint64_t* barrier, int arrivals);
void barrier_arrive(uint64_t* barrier);
void barrier_arrive_after_copies(uint64_t* barrier);
void barrier_arrive_expecting(uint64_t* barrier, int bytes);
void barrier_wait(uint64_t* barrier, int parity);

void copy_async(void* shared, const void* global);
void wait_for_copies();
void copy_bulk(void* shared, const void* global, int bytes, uint64_t* barrier);
void prefetch_bulk(const void* global, int bytes);
inline void fence_async_proxy() {}

void load_matrices(uint32_t (&fragment)[4], const void* shared_row);
void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma(int32_t* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

inline float exp2_approx(float x) { return x < -126 ? 0 : exp2f(x); }

void store_release(uint32_t* flag, uint32_t value);
uint32_t load_acquire(const uint32_t* flag);
uint64_t nanoseconds();

}  // namespace sluice::cuda::ptx
