#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/isa.h"

namespace sluice::cpu {
inline void PrintTo(const Isa& isa, std::ostream* out) { *out << isa.name; }
}  // namespace sluice::cpu

namespace sluice::test {

// Every instruction set of this build, and the 16-lane kernels in a form that runs anywhere.
std::vector<cpu::Isa> kernel_sets();

// A test that runs on each of `kernel_sets`, and is skipped for those that this CPU lacks.
class KernelSetTest : public testing::TestWithParam<cpu::Isa> {
 protected:
  void SetUp() override;

  static const cpu::Kernels& kernels() { return *GetParam().kernels; }
  // With `kOpCaseLimits`.
  static Backend backend(int threads = 1);
};

}  // namespace sluice::test

#define SLUICE_ON_EACH_KERNEL_SET(suite)                                    \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(test::kernel_sets()), \
                           testing::PrintToStringParamName())
