#pragma once

// Stands in for the header of this name in src/, which says what each function does.

#include "backend/cuda/kernels/ptx.cuh"
#include "emulation/wgmma.h"

namespace sluice::cuda::ptx {

void wgmma_fence();
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  emulation::finish_wgmma_groups(kPending);
}

template <int kRegisters>
void keep_only_registers() {}
template <int kRegisters>
void claim_registers() {}

inline void pin(float& /*value*/) {}
inline void pin(int32_t& /*value*/) {}

template <Half kHalf = Half::kBf16, typename Sum, int kSums>
void wgmma(Sum (&sums)[kSums], uint64_t a, uint64_t b) {
  emulation::issue_wgmma({sums, kOperandType<kHalf, Sum>, 2 * kSums, a, {}, b});
}

template <Half kHalf = Half::kBf16, int kSums>
void wgmma(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t b) {
  emulation::issue_wgmma(
      {sums, kOperandType<kHalf, float>, 2 * kSums, std::nullopt, {a[0], a[1], a[2], a[3]}, b});
}

}  // namespace sluice::cuda::ptx
