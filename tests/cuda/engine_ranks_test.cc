// The whole engine over emulated GPUs, each rank a thread.

#include <gtest/gtest.h>
#include <unistd.h>

#include <thread>

#include "backend/cuda/cuda_backend.h"
#include "base/text.h"
#include "checks/scenario.h"
#include "comm/shared_memory.h"
#include "engine/engine_core.h"
#include "executor/executor.h"

namespace sluice::checks {
namespace {

struct Setting {
  int ranks;
  const char* moe;
  const char* quantize;
};

Plan plan_for(const Setting& setting) {
  EngineOptions options;
  options.ep_size = setting.ranks;
  options.moe = setting.moe;
  options.quantize = setting.quantize;
  options.max_num_seqs = 1;
  options.max_num_batched_tokens = 24;  // a prompt takes several rounds
  options.num_speculative_tokens = 1;
  Device device = cuda::find_device();
  device.visible = setting.ranks;
  Plan plan = make_plan(scenario_checkpoint(Size::kTiny), device, options);
  plan.speculation.adapts = false;
  return plan;
}

void follow(const Plan& plan, const std::string& group, int rank) {
  const auto transport = join_shared_memory(group, rank, plan.ranks, kRankDeadline);
  ModelRunner runner(scenario_checkpoint(Size::kTiny), plan,
                     cuda::make_backend(plan, transport.get()));
  run_steps(*transport, runner);
}

// Of two requests, one of which ends early and leaves its rank idle.
std::vector<float> logprobs_with(const Setting& setting) {
  const Plan plan = plan_for(setting);
  const std::string group = concat("emulated-", getpid(), '-', setting.ranks);
  std::vector<std::jthread> workers;
  for (int rank = 1; rank < plan.ranks; ++rank) workers.emplace_back(follow, plan, group, rank);
  const auto transport =
      plan.ranks > 1 ? join_shared_memory(group, 0, plan.ranks, kRankDeadline) : nullptr;
  EngineCore core(
      plan, std::make_unique<Executor>(scenario_checkpoint(Size::kTiny), plan,
                                       cuda::make_backend(plan, transport.get()), transport.get()));

  std::vector<std::unique_ptr<Sequence>> sequences;
  for (const int tokens : {2, 5}) {
    Request request;
    for (Token token = 0; token < 22 - tokens; ++token)
      request.prompt.push_back(token * 9 + tokens);
    request.params.max_tokens = tokens;
    request.params.logprobs = 2;
    core.scheduler.add(*sequences.emplace_back(core.factory.for_generation(std::move(request))));
  }
  for (; !core.scheduler.idle(); core.scheduler.free_finished()) core.iterate();
  if (transport) stop_workers(*transport);
  workers.clear();

  std::vector<float> logprobs;
  for (const auto& sequence : sequences) {
    EXPECT_EQ(sequence->finish_reason, FinishReason::kLength);
    for (const TokenLogprob& entry : sequence->output_logprobs.entries)
      logprobs.push_back(entry.logprob);
  }
  return logprobs;
}

class EmulatedRanks : public testing::TestWithParam<Setting> {};

// Each rank has one sequence, so its dense layers see the batches that one rank's do.
TEST_P(EmulatedRanks, GiveTheBitsOfOneRank) {
  EXPECT_EQ(logprobs_with(GetParam()), logprobs_with({1, "auto", GetParam().quantize}));
}

INSTANTIATE_TEST_SUITE_P(, EmulatedRanks,
                         testing::Values(Setting{2, "fused", "w8a8"}, Setting{2, "unfused", "none"},
                                         Setting{3, "unfused", "w8a8"}),
                         [](const auto& test) { return concat(test.param.moe, test.param.ranks); });

}  // namespace
}  // namespace sluice::checks
