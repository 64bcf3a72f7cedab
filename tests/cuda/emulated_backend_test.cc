// The CUDA back end's own sources, on each emulated architecture.

#include <gtest/gtest.h>

#include <iostream>
#include <thread>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/steps.h"
#include "base/text.h"
#include "checks/checks.h"
#include "emulation/device.h"
#include "emulation/memory.h"
#include "emulation/overlap.h"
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
  const emulation::OverlapCheck overlap;
  check_model(target_, Size::kTiny, "w8a8", expect_passed_);
}

TEST_P(EmulatedCuda, WithHostExpertsTheModelMatchesTheCpu) {
  const emulation::OverlapCheck overlap;
  check_model(target_, Size::kTiny, "none", expect_passed_, /*expert_device=*/"cpu");
}

TEST_P(EmulatedCuda, SpeculatesAndCachesPrefixes) {
  const emulation::OverlapCheck overlap;
  check_serving(target_, expect_passed_);
}

TEST_P(EmulatedCuda, SwitchesChangeOnlyTheSpeed) {
  const emulation::OverlapCheck overlap;
  check_switches(target_, expect_passed_);
}

TEST_P(EmulatedCuda, ExpertsDoNotDependOnTheBatch) {
  for (const DType format : {DType::kBf16, DType::kInt8})
    check_moe_batches(target_, Size::kTiny, format, expect_passed_);
}

TEST_P(EmulatedCuda, RanksGiveTheBitsOfOneRank) {
  for (const DType format : {DType::kBf16, DType::kInt8})
    check_ranks(Size::kTiny, format, expect_passed_);
}

class EmulatedRanks : public testing::TestWithParam<RankSetting> {};

TEST_P(EmulatedRanks, GiveWhatOneRankDoesAndFreeTheirWindows) {
  std::vector<std::jthread> workers;
  check_engine_ranks(
      GetParam(), [&](const std::function<void()>& worker) { workers.emplace_back(worker); },
      [](const Finding& finding) { EXPECT_TRUE(finding.passed) << finding.detail; });
  workers.clear();
  EXPECT_EQ(emulation::allocated_device_bytes(), 0);
}

INSTANTIATE_TEST_SUITE_P(
    , EmulatedRanks,
    testing::Values(RankSetting{2, "fused", "w8a8"}, RankSetting{2, "unfused", "none"},
                    RankSetting{3, "unfused", "w8a8"}, RankSetting{2, "fused", "w8a8", 2},
                    RankSetting{3, "unfused", "none", 3}),
    [](const auto& test) {
      return concat(test.param.moe, test.param.ranks, "_tp", test.param.tp_size);
    });

TEST(GraphCache, DropsTheGraphThatWasUsedLongestAgo) {
  const cuda::Context context(plan_without_model(cuda::find_device(), {}, {}));
  cuda::GraphCache graphs(context, /*capacity=*/2);
  std::vector<int> recorded;
  for (const int rows : {1, 2, 1, 3, 1, 3, 2})
    graphs.run(&graphs, {.rows = rows, .outputs = rows}, [&] { recorded.push_back(rows); });
  EXPECT_EQ(recorded, (std::vector{1, 2, 3, 2}));
}

INSTANTIATE_TEST_SUITE_P(, EmulatedCuda, testing::Values(&emulation::kAmpere, &emulation::kHopper),
                         [](const auto& test) { return test.param->name; });

}  // namespace
}  // namespace sluice::checks
