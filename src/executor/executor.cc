#include "executor/executor.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/progress.h"
#include "sluice/error.h"

namespace sluice {
namespace {

enum class Command : int32_t {
  kStep,        // then a step; the answer is its samples
  kExpertLoad,  // the answer is an array for each MoE layer
  kDisconnect,
  kStop,
};

void command_workers(Transport& transport, Command command) {
  Message message;
  message.put(command);
  for (int rank = 1; rank < transport.size(); ++rank) message.send(transport, rank);
}

// Only the first rank of a group samples.
void put_step(const Step& step, bool samples, Message& message) {
  message.put(step.pass);
  message.put(step.max_rank_rows);
  message.put(step.draft_vocabulary);
  const std::array<const void*, 4> for_sampling = {&step.logits_requests, &step.token_lists,
                                                   &step.biases, &step.masks};
  Step::for_each_array(step, [&](const auto& array) {
    const bool is_wanted = samples || std::ranges::count(for_sampling, &array) == 0;
    message.put_array(std::span(array).first(is_wanted ? array.size() : 0));
  });
}

void take_step(Message& message, Step& step) {
  message.take(step.pass);
  message.take(step.max_rank_rows);
  message.take(step.draft_vocabulary);
  Step::for_each_array(step, [&]<typename T>(std::vector<T>& array) {
    const std::span<const T> values = message.take_array<T>();
    array.assign(values.begin(), values.end());
  });
}

}  // namespace

Executor::Executor(Checkpoint checkpoint, const Plan& plan, Backend backend, Transport* transport,
                   const LoadProgress& progress)
    : transport_(transport),
      tp_size_(plan.tp_size),
      messages_(plan.ranks),
      samples_(plan.groups()) {
  load(std::move(checkpoint), plan, std::move(backend), progress);
}

void Executor::load(Checkpoint checkpoint, const Plan& plan, Backend backend,
                    const LoadProgress& progress) {
  runner_ =
      std::make_unique<ModelRunner>(std::move(checkpoint), plan, std::move(backend), progress);
}

void Executor::abandon_steps(bool keeps_weights) {
  uncollected_steps_ = 0;
  if (runner_) backend().experts->abandon_exchange();
  if (!keeps_weights) runner_.reset();
}

// After a step that failed, the workers cannot be counted on.
Executor::~Executor() {
  if (transport_ == nullptr || uncollected_steps_ > 0 || !runner_) return;
  try {
    command_workers(*transport_, Command::kDisconnect);
    backend().experts->disconnect();
  } catch (const DeviceError& error) {
    transport_->fail(error.what());
  }
}

void Executor::submit(std::span<const Step> steps) {
  ++uncollected_steps_;
  for (int rank = 1; rank < std::ssize(messages_); ++rank) {
    Message& message = messages_[rank];
    message.clear();
    message.put(Command::kStep);
    put_step(steps[rank / tp_size_], /*samples=*/rank % tp_size_ == 0, message);
    message.send(*transport_, rank);
  }
  runner_->submit(steps.front());
}

std::span<const Samples> Executor::collect() {
  samples_.front() = runner_->collect();
  for (int rank = 1; rank < std::ssize(messages_); ++rank) {
    Message& message = messages_[rank];
    message.receive(*transport_, rank);
    if (rank % tp_size_ != 0) continue;
    samples_[rank / tp_size_] = {message.take_array<Token>(), message.take_array<TokenLogprob>(),
                                 message.take_array<float>()};
  }
  --uncollected_steps_;
  return samples_;
}

std::vector<std::vector<int64_t>> Executor::expert_load() {
  std::vector<std::vector<int64_t>> load = runner_->decoder().expert_load();
  for (int rank = 1; rank < std::ssize(messages_); ++rank) {
    Message& message = messages_[rank];
    message.clear();
    message.put(Command::kExpertLoad);
    message.send(*transport_, rank);
    message.receive(*transport_, rank);
    for (std::vector<int64_t>& layer : load)
      std::ranges::transform(layer, message.take_array<int64_t>(), layer.begin(), std::plus());
  }
  // A lost rank's counts go with it, and totals must not fall.
  if (reported_load_.empty()) reported_load_ = counted_load_ = load;
  for (size_t layer = 0; layer < load.size(); ++layer) {
    for (size_t expert = 0; expert < load[layer].size(); ++expert)
      reported_load_[layer][expert] +=
          std::max<int64_t>(0, load[layer][expert] - counted_load_[layer][expert]);
  }
  counted_load_ = std::move(load);
  return reported_load_;
}

void Executor::check_ranks() const {
  if (transport_ != nullptr) transport_->check();
}

void run_steps(Transport& transport, ModelRunner& runner) {
  Message message;
  Step step;
  while (true) {
    message.receive(transport, 0);
    const Command command = message.take_array<Command>().front();
    if (command == Command::kStop) return;
    if (command == Command::kDisconnect) {
      runner.backend().experts->disconnect();
      continue;
    }
    if (command == Command::kStep) take_step(message, step);
    message.clear();
    if (command == Command::kExpertLoad) {
      for (const std::vector<int64_t>& load : runner.decoder().expert_load())
        message.put_array(std::span(load));
    } else {
      runner.submit(step);
      const Samples samples = runner.collect();
      message.put_array(samples.tokens);
      message.put_array(samples.logprobs);
      message.put_array(samples.logits);
    }
    message.send(transport, 0);
    note_progress();
  }
}

void stop_workers(Transport& transport) { command_workers(transport, Command::kStop); }

}  // namespace sluice
