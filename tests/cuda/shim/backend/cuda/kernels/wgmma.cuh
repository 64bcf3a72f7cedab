#pragma once

// Stands in for the header of this name in src/, which says what each function does.

#include <type_traits>

#include "backend/cuda/kernels/ptx.cuh"
#include "emulation/wgmma.h"

namespace sluice::cuda::ptx {

void wgmma_fence();
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  emulation::finish_wgmma_groups(kPending);
}

inline void pin(float& /*value*/) {}
inline void pin(int32_t& /*value*/) {}

template <typename Sum, int kSums>
void wgmma(Sum (&sums)[kSums], uint64_t a, uint64_t b) {
  emulation::issue_wgmma({sums, std::is_integral_v<Sum>, 2 * kSums, a, {}, b});
}

template <int kSums>
void wgmma(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t b) {
  emulation::issue_wgmma({sums, false, 2 * kSums, std::nullopt, {a[0], a[1], a[2], a[3]}, b});
}

}  // namespace sluice::cuda::ptx
