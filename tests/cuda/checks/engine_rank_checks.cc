#include <unistd.h>

#include <cmath>
#include <optional>

#include "backend/cuda/cuda_backend.h"
#include "base/text.h"
#include "checks/scenario.h"
#include "comm/shared_memory.h"
#include "engine/engine_core.h"
#include "executor/executor.h"

namespace sluice::checks {
namespace {

Plan plan_for(const RankSetting& setting) {
  EngineOptions options;
  options.ep_size = setting.ranks;
  options.tp_size = setting.tp_size;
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

void follow(const RankSetting& setting, const std::string& group, int rank) {
  const Plan plan = plan_for(setting);
  const auto transport = join_shared_memory(group, rank, plan.ranks, kRankDeadline);
  ModelRunner runner(scenario_checkpoint(Size::kTiny), plan,
                     cuda::make_backend(plan, transport.get()));
  run_steps(*transport, runner);
}

// Of two requests, one of which ends early and leaves its rank idle.
std::vector<float> logprobs_with(const RankSetting& setting, const StartWorker& start_worker) {
  const std::string group = concat("check-", getpid(), '-', setting.ranks);
  for (int rank = 1; rank < setting.ranks; ++rank)
    start_worker([=] { follow(setting, group, rank); });
  const Plan plan = plan_for(setting);
  const auto transport =
      plan.ranks > 1 ? join_shared_memory(group, 0, plan.ranks, kRankDeadline) : nullptr;
  std::optional<EngineCore> core(
      std::in_place, plan,
      std::make_unique<Executor>(scenario_checkpoint(Size::kTiny), plan,
                                 cuda::make_backend(plan, transport.get()), transport.get()));

  std::vector<std::unique_ptr<Sequence>> sequences;
  for (const int tokens : {2, 5}) {
    Request request;
    for (Token token = 0; token < 22 - tokens; ++token)
      request.prompt.push_back(token * 9 + tokens);
    request.params.max_tokens = tokens;
    request.params.logprobs = 2;
    core->scheduler.add(*sequences.emplace_back(core->factory.for_generation(std::move(request))));
  }
  for (; !core->scheduler.idle(); core->scheduler.free_finished()) core->iterate();
  core.reset();
  if (transport) stop_workers(*transport);

  std::vector<float> logprobs;
  for (const auto& sequence : sequences) {
    if (sequence->finish_reason != FinishReason::kLength) throw RequestError(sequence->error);
    for (const TokenLogprob& entry : sequence->output_logprobs.entries)
      logprobs.push_back(entry.logprob);
  }
  return logprobs;
}

}  // namespace

// Each rank has one sequence, so its dense layers see the batches that one rank's do.
void check_engine_ranks(const RankSetting& setting, const StartWorker& start_worker,
                        const Report& report) {
  const std::vector<float> logprobs = logprobs_with(setting, start_worker);
  const std::vector<float> expected = logprobs_with({1, "auto", setting.quantize}, start_worker);
  const std::string name = concat("the engine on ", setting.ranks, " ranks, ", setting.moe);
  if (setting.tp_size == 1) {
    const bool same = logprobs == expected;
    return report({name, same, same ? "the bits of one rank" : "other bits than one rank's"});
  }
  // A divided shared expert rounds its gate and up to BF16, as a dense layer does.
  double error = 0;
  for (size_t index = 0; index < expected.size(); ++index)
    error += std::abs(logprobs.at(index) - expected[index]) / static_cast<double>(expected.size());
  const Distance& limit = std::string_view(setting.quantize) == "none" ? kBf16Limit : kW8a8Limit;
  report({name, error <= limit.logprob_error / 4, concat("logprobs differ by ", error)});
}

}  // namespace sluice::checks
