#include "sluice/engine.h"

#include <algorithm>
#include <utility>

#include "backend/devices.h"
#include "base/text.h"
#include "engine/cache_identity.h"
#include "engine/stream.h"
#include "executor/rank_group.h"
#include "plan/vision.h"

namespace sluice {
namespace {

// No request is to blame for the error that a stopped engine gives it.
void throw_if_stopped(const EngineThread& thread) {
  if (const std::string failure = thread.stats().failure; !failure.empty())
    throw DeviceError(failure);
}

}  // namespace

struct Engine::Impl {
  Impl(const Checkpoint& checkpoint, const EngineOptions& options, const LoadProgress& progress)
      : ranks(checkpoint, options),
        plan(make_plan(checkpoint, ranks.device(), ranks.options())),
        disk(options.cache_dir
                 ? std::make_unique<DiskStore>(*options.cache_dir, plan.disk_cache_bytes)
                 : nullptr),
        core(plan, ranks.load(checkpoint, ranks.options(), plan, progress)),
        watch(ranks.watch_self(step_deadlines(plan.device))) {
    const ScopedAffinity pinned = ranks.pin_to_own_node();
    if (plan.vision)
      core.image_encoder = std::make_unique<ImageEncoder>(make_backend(tower_plan(plan)),
                                                          checkpoint.vision.value(), plan);
    if (disk) core.scheduler.use_disk({*disk, *core.executor, cache_identity(checkpoint, plan)});
    std::optional<int64_t> max_requests = options.max_queued_requests;
    if (max_requests) *max_requests += int64_t{plan.groups()} * plan.limits.max_sequences;
    thread = std::make_unique<EngineThread>(core, max_requests, &recovery);
  }

  RankGroup ranks;
  Plan plan;
  std::unique_ptr<DiskStore> disk;
  EngineCore core;
  Recovery recovery{ranks, plan};
  std::unique_ptr<StallWatchdog> watch;
  std::unique_ptr<EngineThread> thread;
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options,
               const LoadProgress& progress)
    : impl_(std::make_unique<Impl>(open_checkpoint(model, Weights::kRequired, options.hf_overrides),
                                   options, progress)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Stream Engine::submit(std::vector<Request> requests, const std::function<void()>& on_output) {
  std::vector<std::shared_ptr<RequestState>> states;
  for (Request& request : requests) {
    try {
      states.push_back(std::make_shared<RequestState>(
          impl_->core.factory.for_generation(std::move(request)), on_output));
      states.back()->sequence->running_siblings = states.front()->sequence->running_siblings;
    } catch (const RequestError& error) {
      if (requests.size() == 1) throw;
      throw RequestError(concat("request ", states.size(), ": ", error.what()));
    }
  }
  return Stream(std::make_unique<Stream::Impl>(*impl_->thread, states, impl_->plan));
}

std::vector<Output> Engine::generate(std::vector<Request> requests) {
  for (Request& request : requests) {
    if (request.guided) throw RequestError("a guided request needs `submit`, for its masks");
    request.interactive = false;
  }
  std::vector<Output> outputs(requests.size());
  for (Stream stream = submit(std::move(requests)); !stream.done();) {
    for (Output& delta : stream.next()) {
      if (delta.finish_reason == FinishReason::kError) throw_if_stopped(*impl_->thread);
      Output& output = outputs[delta.index];
      if (output.tokens.empty()) {
        output = std::move(delta);
        continue;
      }
      std::ranges::move(delta.tokens, std::back_inserter(output.tokens));
      std::ranges::move(delta.logprobs, std::back_inserter(output.logprobs));
      output.finish_reason = delta.finish_reason;
      output.error = delta.error;
    }
  }
  return outputs;
}

std::vector<float> Engine::logits(const std::vector<Token>& tokens,
                                  const std::function<void()>& poll,
                                  const std::vector<PromptImage>& images) {
  constexpr std::chrono::milliseconds kPollInterval(50);
  std::vector<float> logits;
  const std::vector states = {std::make_shared<RequestState>(
      impl_->core.factory.for_scoring(tokens, logits, images), nullptr)};
  Stream stream(std::make_unique<Stream::Impl>(*impl_->thread, states, impl_->plan));
  while (!stream.done()) {
    try {
      if (poll) poll();
    } catch (...) {
      stream.cancel(0);
      while (!stream.done()) stream.next();  // the step in flight still writes to `logits`
      throw;
    }
    for (const Output& output : stream.next(kPollInterval)) {
      if (output.finish_reason != FinishReason::kError) continue;
      throw_if_stopped(*impl_->thread);
      throw RequestError(output.error);
    }
  }
  return logits;
}

std::vector<std::vector<int64_t>> Engine::expert_load() { return impl_->thread->expert_load(); }

EngineStats Engine::stats() const { return impl_->thread->stats(); }
int Engine::vocab_size() const { return impl_->plan.vocab_size; }
int Engine::max_model_len() const { return impl_->plan.limits.max_model_len; }
std::string Engine::plan_json() const { return impl_->plan.json(); }

std::string plan_json(const std::filesystem::path& model, const EngineOptions& options) {
  const Checkpoint checkpoint = open_checkpoint(model, Weights::kMayBeAbsent, options.hf_overrides);
  const auto [device, planned] = plan_inputs(checkpoint, options);
  return checkpoint.estimate ? make_estimate(checkpoint, device, planned).json()
                             : make_plan(checkpoint, device, planned).json();
}

}  // namespace sluice
