#include "support/kernel_sets.h"

#include "backend/cpu/cpu_backend.h"
#include "diagnostics/op_cases.h"

namespace sluice::cpu::wide {
extern const Kernels kKernels;
}

namespace sluice::test {

std::vector<cpu::Isa> kernel_sets() {
  std::vector<cpu::Isa> sets = cpu::known_isas();
#if defined(__x86_64__)
  sets.push_back({"avx512_emulated", &cpu::wide::kKernels, true, "nothing"});
#endif
  return sets;
}

void KernelSetTest::SetUp() {
  if (!GetParam().supported) GTEST_SKIP() << "needs " << GetParam().needs;
}

Backend KernelSetTest::backend(int threads) {
  EngineOptions options;
  options.threads = threads;
  return cpu::make_backend(plan_without_model(cpu::find_device(), options, kOpCaseLimits),
                           kernels());
}

}  // namespace sluice::test
