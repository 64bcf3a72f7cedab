#include "executor/executor.h"

#include <algorithm>
#include <functional>

#include "base/progress.h"

namespace sluice {
namespace {

enum class Command : int32_t {
  kStep,        // then a step; the answer is its samples
  kExpertLoad,  // the answer is an array for each MoE layer
  kStop,
};

void put_step(const Step& step, Message& message) {
  message.put(step.pass);
  message.put(step.max_rank_rows);
  Step::for_each_array(step, [&](const auto& array) { message.put_array(std::span(array)); });
}

void take_step(Message& message, Step& step) {
  message.take(step.pass);
  message.take(step.max_rank_rows);
  Step::for_each_array(step, [&]<typename T>(std::vector<T>& array) {
    const std::span<const T> values = message.take_array<T>();
    array.assign(values.begin(), values.end());
  });
}

}  // namespace

Executor::Executor(Checkpoint checkpoint, const Plan& plan, Backend backend, Transport* transport,
                   const LoadProgress& progress)
    : runner_(std::move(checkpoint), plan, std::move(backend), progress),
      transport_(transport),
      messages_(plan.ranks),
      samples_(plan.ranks) {}

void Executor::submit(std::span<const Step> steps) {
  for (int rank = 1; rank < std::ssize(steps); ++rank) {
    Message& message = messages_[rank];
    message.clear();
    message.put(Command::kStep);
    put_step(steps[rank], message);
    message.send(*transport_, rank);
  }
  own_step_ = &steps.front();
  runner_.forward(*own_step_);
}

std::span<const Samples> Executor::collect() {
  samples_.front() = runner_.sample(*own_step_);
  for (int rank = 1; rank < std::ssize(samples_); ++rank) {
    Message& message = messages_[rank];
    message.receive(*transport_, rank);
    samples_[rank] = {message.take_array<Token>(), message.take_array<TokenLogprob>(),
                      message.take_array<float>()};
  }
  return samples_;
}

std::vector<std::vector<int64_t>> Executor::expert_load() {
  std::vector<std::vector<int64_t>> load = runner_.decoder().expert_load();
  for (int rank = 1; rank < std::ssize(messages_); ++rank) {
    Message& message = messages_[rank];
    message.clear();
    message.put(Command::kExpertLoad);
    message.send(*transport_, rank);
    message.receive(*transport_, rank);
    for (std::vector<int64_t>& layer : load)
      std::ranges::transform(layer, message.take_array<int64_t>(), layer.begin(), std::plus());
  }
  return load;
}

void run_steps(Transport& transport, ModelRunner& runner) {
  Message message;
  Step step;
  while (true) {
    message.receive(transport, 0);
    const Command command = message.take_array<Command>().front();
    if (command == Command::kStop) return;
    if (command == Command::kStep) take_step(message, step);
    message.clear();
    if (command == Command::kExpertLoad) {
      for (const std::vector<int64_t>& load : runner.decoder().expert_load())
        message.put_array(std::span(load));
    } else {
      runner.forward(step);
      const Samples samples = runner.sample(step);
      message.put_array(samples.tokens);
      message.put_array(samples.logprobs);
      message.put_array(samples.logits);
    }
    message.send(transport, 0);
    note_progress();
  }
}

void stop_workers(Transport& transport) {
  Message stop;
  stop.put(Command::kStop);
  for (int rank = 1; rank < transport.size(); ++rank) stop.send(transport, rank);
}

}  // namespace sluice
