// What CANN's compiler would make of src/backend/ascend/kernels/library.cc.
#include <unistd.h>

#include "backend/ascend/kernels/delta_cube.h"
#include "backend/ascend/kernels/delta_vector.h"
#include "backend/ascend/kernels/moe_cube.h"
#include "backend/ascend/kernels/moe_vector.h"
#include "core/machine.h"

namespace sluice::ascend::kernels {
namespace {

template <typename Launch>
void run_core(const Launch& launch) {
  auto& memory = pto::NPUMemoryModel::Instance();
  memory.Initialize(stand_in::chip() == stand_in::Chip::kA5 ? pto::NPUArch::A5
                                                            : pto::NPUArch::A2A3);
  std::memset(memory.GetUBBase(), stand_in::kPoison, kUnifiedBytes);
  core::index() % stand_in::kCoresPerBlock == 0 ? run_on_cube(launch) : run_on_vector(launch);
}

void launch_moe(const MoeLaunch& launch, uint32_t blocks, void* stream) {
  core::launch("sluice_moe", blocks, stream, launch.ranks > 1, [launch] {
    MoeLaunch faulty = launch;
    if (stand_in::asked_to_fail("sluice_moe:wrong")) faulty.scale *= 2;
    run_core(faulty);
  });
}

void launch_delta(const DeltaLaunch& launch, uint32_t blocks, void* stream) {
  core::launch("sluice_delta", blocks, stream, false, [launch] {
    if (stand_in::asked_to_fail("sluice_delta:hang")) pause();
    run_core(launch);
  });
}

}  // namespace

CANN_API const Library* sluice_ascend_kernels() {
  static const Library library = {launch_moe, launch_delta};
  return stand_in::setting("CANN_STAND_IN_KERNELS", 1) != 0 ? &library : nullptr;
}

}  // namespace sluice::ascend::kernels
