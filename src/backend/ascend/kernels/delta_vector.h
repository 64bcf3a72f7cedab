#pragma once

#include "backend/ascend/kernels/delta_chunks.h"
#include "backend/ascend/kernels/delta_rows.h"
#include "backend/ascend/kernels/delta_tokens.h"

namespace sluice::ascend::kernels {

AICORE inline void run_on_vector(const DeltaLaunch& launch) {
  if (launch.stage == kConvolve) DeltaRows(launch).convolve();
  if (launch.stage == kSolve) ChunkSolver(launch).run();
  if (launch.stage == kScan) TokenScan(launch).run();
  if (launch.stage == kGatedNorm) DeltaRows(launch).gate_and_norm();
}

}  // namespace sluice::ascend::kernels
