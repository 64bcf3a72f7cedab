#include "sluice/engine.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "engine/rank_group.h"
#include "engine/stream.h"

namespace sluice {
namespace {

// No request is to blame for the error that a stopped engine gives it.
void throw_if_stopped(const Runner& runner) {
  if (const std::string failure = runner.stats().failure; !failure.empty())
    throw DeviceError(failure);
}

}  // namespace

struct Engine::Impl {
  Impl(Checkpoint checkpoint, const EngineOptions& options, const LoadProgress& progress)
      : vocab_size(checkpoint.spec.vocab_size),
        ranks(checkpoint, options),
        plan(make_plan(checkpoint, ranks.device(), ranks.options())),
        loop(ranks.load(std::move(checkpoint), ranks.options(), plan, progress)),
        watch(ranks.watch_front(step_deadlines(plan.device))) {
    const ScopedAffinity pinned = ranks.pin_to_front_node();
    std::optional<int64_t> most_requests = options.max_queued_requests;
    if (most_requests) *most_requests += int64_t{plan.ranks} * plan.limits.max_sequences;
    runner = std::make_unique<Runner>(*loop, most_requests);
  }

  int vocab_size;
  RankGroup ranks;
  Plan plan;
  std::unique_ptr<StepLoop> loop;
  std::unique_ptr<StallWatch> watch;
  std::unique_ptr<Runner> runner;
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options,
               const LoadProgress& progress)
    : impl_(std::make_unique<Impl>(open_checkpoint(model, Weights::kRequired, options.hf_overrides),
                                   options, progress)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Stream Engine::submit(std::vector<Request> requests, const std::function<void()>& on_news) {
  std::vector<std::shared_ptr<Ticket>> tickets;
  for (Request& request : requests) {
    try {
      tickets.push_back(std::make_shared<Ticket>(
          impl_->loop->factory().to_generate(std::move(request)), on_news));
      tickets.back()->sequence->running_in_batch = tickets.front()->sequence->running_in_batch;
    } catch (const RequestError& error) {
      if (requests.size() == 1) throw;
      throw RequestError(concat("request ", tickets.size(), ": ", error.what()));
    }
  }
  return Stream(std::make_unique<Stream::Impl>(*impl_->runner, tickets, vocab_size()));
}

std::vector<Output> Engine::generate(std::vector<Request> requests) {
  for (Request& request : requests) {
    if (request.guided) throw RequestError("a guided request needs `submit`, for its masks");
    request.interactive = false;
  }
  std::vector<Output> outputs(requests.size());
  for (Stream stream = submit(std::move(requests)); !stream.done();) {
    for (Output& news : stream.next()) {
      if (news.finish_reason == FinishReason::kError) throw_if_stopped(*impl_->runner);
      Output& output = outputs[news.index];
      if (output.tokens.empty()) {
        output = std::move(news);
        continue;
      }
      std::ranges::move(news.tokens, std::back_inserter(output.tokens));
      std::ranges::move(news.logprobs, std::back_inserter(output.logprobs));
      output.finish_reason = news.finish_reason;
      output.error = news.error;
    }
  }
  return outputs;
}

std::vector<float> Engine::logits(const std::vector<Token>& tokens,
                                  const std::function<void()>& poll) {
  constexpr std::chrono::milliseconds kPollInterval(50);
  std::vector<float> logits;
  const std::vector tickets = {
      std::make_shared<Ticket>(impl_->loop->factory().to_score(tokens, logits), nullptr)};
  Stream stream(std::make_unique<Stream::Impl>(*impl_->runner, tickets, vocab_size()));
  while (!stream.done()) {
    try {
      if (poll) poll();
    } catch (...) {
      stream.cancel(0);
      while (!stream.done()) stream.next();  // the step in flight still writes to `logits`
      throw;
    }
    for (const Output& news : stream.next(kPollInterval)) {
      if (news.finish_reason != FinishReason::kError) continue;
      throw_if_stopped(*impl_->runner);
      throw RequestError(news.error);
    }
  }
  return logits;
}

std::vector<std::vector<int64_t>> Engine::expert_load() { return impl_->runner->expert_load(); }

EngineStats Engine::stats() const { return impl_->runner->stats(); }
int Engine::vocab_size() const { return impl_->vocab_size; }
int Engine::max_model_len() const { return impl_->plan.limits.max_model_len; }
std::string Engine::plan_json() const { return impl_->plan.json(); }

std::string plan_json(const std::filesystem::path& model, const EngineOptions& options) {
  const Checkpoint checkpoint = open_checkpoint(model, Weights::kMayBeAbsent, options.hf_overrides);
  const auto [device, planned] = plan_inputs(checkpoint, options);
  return checkpoint.estimate ? make_estimate(checkpoint, device, planned).json()
                             : make_plan(checkpoint, device, planned).json();
}

}  // namespace sluice
