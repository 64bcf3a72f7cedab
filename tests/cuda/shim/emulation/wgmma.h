#pragma once

// A wgmma reads shared memory and updates its sums only when its warp waits for it.

#include <array>
#include <cstdint>
#include <optional>

#include "base/dtype.h"

namespace sluice::emulation {

// One thread's operands.
struct Wgmma {
  void* sums;
  DType type;
  int columns;
  std::optional<uint64_t> a_descriptor;
  std::array<uint32_t, 4> a_fragment;  // if there is no descriptor
  uint64_t b_descriptor;
};

void issue_wgmma(const Wgmma& wgmma);
void finish_wgmma_groups(int left_pending);

// For the scheduler.
void reset_wgmma();
void require_wgmma_finished();

}  // namespace sluice::emulation
