#pragma once

// Stands in for the header of this name in src/, which says what each function does.

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "base/dtype.h"
#include "base/numbers.h"

namespace sluice::cuda::ptx {

bool on_hopper();

char* dynamic_shared();
uint32_t shared_address(const void* pointer);

void await_prior_kernels();
inline void let_next_kernel_start() {}

void barrier_init(uint64_t* barrier, int arrivals);
void barrier_arrive(uint64_t* barrier);
void barrier_arrive_after_copies(uint64_t* barrier);
void barrier_arrive_expecting(uint64_t* barrier, int bytes);
void barrier_wait(uint64_t* barrier, int parity);

void copy_async(void* shared, const void* global);
void wait_for_copies();
void copy_bulk(void* shared, const void* global, int bytes, uint64_t* barrier,
               bool read_once = false);
void prefetch_bulk(const void* global, int bytes);
void fence_async_proxy();

void load_matrices(uint32_t (&fragment)[4], const void* shared_row);

enum class Half { kBf16, kF16 };

uint16_t narrow_to_f16(float value);
inline float widen_f16(uint16_t bits) { return f16_to_float(bits); }

template <Half kHalf = Half::kBf16>
uint32_t narrow_pair(float low, float high) {
  const auto narrow = kHalf == Half::kBf16 ? float_to_bf16 : narrow_to_f16;
  return narrow(low) | uint32_t{narrow(high)} << 16;
}

template <Half kHalf, typename Sum>
inline constexpr DType kOperandType = std::is_integral_v<Sum> ? DType::kInt8
                                      : kHalf == Half::kBf16  ? DType::kBf16
                                                              : DType::kF16;

void mma(DType type, void* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

template <Half kHalf = Half::kBf16, typename Sum>
void mma(Sum* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma(kOperandType<kHalf, Sum>, sums, a, b0, b1);
}

inline float exp2_approx(float x) { return x < -126 ? 0 : exp2f(x); }

void store_release(uint32_t* flag, uint32_t value);
uint32_t load_acquire(const uint32_t* flag);
uint64_t nanoseconds();

}  // namespace sluice::cuda::ptx
