// The CUDA back end's own sources, on each emulated architecture.

#include <gtest/gtest.h>

#include <iostream>

#include "backend/cuda/cuda_backend.h"
#include "checks/checks.h"
#include "emulation/device.h"
#include "emulation/memory.h"
#include "emulation/stream.h"

namespace sluice::checks {
namespace {

class EmulatedCuda : public testing::TestWithParam<const emulation::Architecture*> {
 protected:
  void SetUp() override {
    emulation::emulate(*GetParam());
    target_ = {cuda::find_device(), [](const Plan& plan) { return cuda::make_backend(plan); }};
  }

  void TearDown() override {
    EXPECT_GT(findings_, 0);
    EXPECT_EQ(emulation::allocated_device_bytes(), 0);
  }

  Target target_;
  int findings_ = 0;
  const Report expect_passed_ = [this](const Finding& finding) {
    ++findings_;
    std::cout << finding.name << ": " << finding.detail << '\n';
    EXPECT_TRUE(finding.passed) << finding.name;
  };
};

TEST_P(EmulatedCuda, OpsMatchTheReference) { check_ops(target_, "", expect_passed_); }

TEST_P(EmulatedCuda, Bf16ModelMatchesTheCpu) {
  const int64_t launches_before = emulation::graph_launches();
  check_model(target_, Size::kTiny, "none", expect_passed_);
  EXPECT_GT(emulation::graph_launches(), launches_before);
}

TEST_P(EmulatedCuda, W8a8ModelMatchesTheCpu) {
  check_model(target_, Size::kTiny, "w8a8", expect_passed_);
}

TEST_P(EmulatedCuda, SpeculatesAndCachesPrefixes) { check_serving(target_, expect_passed_); }

TEST_P(EmulatedCuda, ExpertsDoNotDependOnTheBatch) {
  for (const DType format : {DType::kBf16, DType::kInt8})
    check_moe_batches(target_, Size::kTiny, format, expect_passed_);
}

TEST_P(EmulatedCuda, RanksGiveTheBitsOfOneRank) {
  for (const DType format : {DType::kBf16, DType::kInt8})
    check_ranks(Size::kTiny, format, expect_passed_);
}

INSTANTIATE_TEST_SUITE_P(, EmulatedCuda, testing::Values(&emulation::kAmpere, &emulation::kHopper),
                         [](const auto& test) { return test.param->name; });

}  // namespace
}  // namespace sluice::checks
