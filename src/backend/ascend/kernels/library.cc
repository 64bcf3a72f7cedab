// The kernels' entry points. CANN's compiler makes a pass for each kind of core, and one for the
// host.

#include "backend/ascend/kernels/launches.h"

#if defined(__DAV_CUBE__)
#include "backend/ascend/kernels/delta_cube.h"
#include "backend/ascend/kernels/moe_cube.h"
#define SLUICE_RUN(launch) run_on_cube(launch)
#elif defined(__DAV_VEC__)
#include "backend/ascend/kernels/delta_vector.h"
#include "backend/ascend/kernels/moe_vector.h"
#define SLUICE_RUN(launch) run_on_vector(launch)
#else
#define SLUICE_RUN(launch)
#endif

using sluice::ascend::kernels::DeltaLaunch;
using sluice::ascend::kernels::MoeLaunch;

extern "C" __global__ __aicore__ void sluice_moe(MoeLaunch launch) { SLUICE_RUN(launch); }
extern "C" __global__ __aicore__ void sluice_delta(DeltaLaunch launch) { SLUICE_RUN(launch); }

namespace {

void launch_moe(const MoeLaunch& launch, uint32_t blocks, void* stream) {
  sluice_moe<<<blocks, nullptr, stream>>>(launch);
}

void launch_delta(const DeltaLaunch& launch, uint32_t blocks, void* stream) {
  sluice_delta<<<blocks, nullptr, stream>>>(launch);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const sluice::ascend::kernels::Library*
sluice_ascend_kernels() {
  static const sluice::ascend::kernels::Library library = {launch_moe, launch_delta};
  return &library;
}
