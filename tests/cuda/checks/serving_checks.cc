#include <cmath>

#include "base/text.h"
#include "checks/checks.h"
#include "checks/scenario.h"
#include "engine/engine_core.h"

namespace sluice::checks {
namespace {

class Server {
 public:
  Server(const Target& target, int drafts) {
    Checkpoint checkpoint = scenario_checkpoint(Size::kTiny);
    EngineOptions options;
    options.max_num_seqs = 2;
    options.max_num_batched_tokens = 128;
    options.num_speculative_tokens = drafts;
    Plan plan = make_plan(checkpoint, target.device, options);
    plan.speculation.adapts = false;
    core_ = std::make_unique<EngineCore>(
        plan, std::make_unique<Executor>(std::move(checkpoint), plan, target.make_backend(plan)));
  }

  std::unique_ptr<Sequence> answer(Request request) {
    auto sequence = core_->factory.for_generation(std::move(request));
    core_->scheduler.add(*sequence);
    for (; !core_->scheduler.idle(); core_->scheduler.free_finished()) core_->iterate();
    return sequence;
  }

  EngineStats stats() const { return core_->scheduler.stats(); }

 private:
  std::unique_ptr<EngineCore> core_;
};

}  // namespace

// Two turns with drafts and a cache hit. The CPU then scores the whole conversation from cold.
void check_serving(const Target& target, const Report& report) {
  Server server(target, /*drafts=*/2);
  Server cpu(real_target("cpu"), /*drafts=*/0);
  Request request;
  for (Token token = 0; token < 55; ++token) request.prompt.push_back(token * 7);
  // With so few tokens to choose from, a random head is sometimes right.
  request.params.logit_bias = {{1, 30}, {2, 30}};
  request.params.temperature = 3;
  request.params.seed = 1;
  request.params.max_tokens = 16;
  request.params.logprobs = 0;

  double error = 0;
  int tokens = 0;
  for (int turn = 0; turn < 2; ++turn) {
    const auto reply = server.answer(request);
    request.prompt = reply->tokens;
    Request scoring = {.prompt = reply->tokens, .params = {}};
    scoring.params.max_tokens = scoring.params.prompt_logprobs = 0;
    const auto scored = cpu.answer(scoring);
    auto expected = scored->prompt_logprobs.entries.begin() + reply->prompt_length - 1;
    for (const TokenLogprob& actual : reply->output_logprobs.entries) {
      error += std::abs(actual.logprob - expected++->logprob);
      ++tokens;
    }
  }
  const EngineStats stats = server.stats();
  const bool was_exercised = stats.cached_tokens > 0 && stats.accepted_tokens > 0 &&
                             stats.drafted_tokens > stats.accepted_tokens;
  report({"speculation and the prefix cache",
          was_exercised && error / tokens <= kBf16Limit.logprob_error,
          concat("log-probability error ", error / tokens, ", ", stats.accepted_tokens, " of ",
                 stats.drafted_tokens, " drafts kept, ", stats.cached_tokens, " tokens cached")});
}

}  // namespace sluice::checks
