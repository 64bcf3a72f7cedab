#include "executor/executor.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/progress.h"
#include "sluice/error.h"

namespace sluice {
namespace {

enum class Command : int32_t {
  kStep,        // then a step; the answer is its samples
  kExpertLoad,  // the answer is an array for each MoE layer
  kCacheBytes,  // these three: then a CacheEntry, and for a write its bytes
  kReadCache,
  kWriteCache,
  kDisconnect,
  kStop,
};

void command_workers(Transport& transport, Command command) {
  Message message;
  message.put(command);
  for (int rank = 1; rank < transport.size(); ++rank) message.send(transport, rank);
}

struct CacheEntry {
  CacheKind kind = CacheKind::kPage;
  int32_t index = 0;
};

// Leaves the answer in `message`.
void ask_about_cache(Transport& transport, int rank, Command command, CacheEntry entry,
                     std::span<const std::byte> bytes, Message& message) {
  message.clear();
  message.put(command);
  message.put(entry);
  message.put_array(bytes);
  message.send(transport, rank);
  message.receive(transport, rank);
}

void answer_about_cache(Command command, CacheStore& cache, Message& message) {
  const auto [kind, index] = message.take_array<CacheEntry>().front();
  if (command == Command::kWriteCache)
    cache.copy_from_host(kind, message.take_array<std::byte>(), index);
  message.clear();
  if (command == Command::kCacheBytes) message.put(cache.entry_bytes(kind));
  if (command == Command::kReadCache)
    cache.copy_to_host(kind, index, message.room_for<std::byte>(cache.entry_bytes(kind)));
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

ExpertCacheStats Executor::expert_cache_stats() const {
  return runner_ ? backend().of_experts().experts->cache_stats() : ExpertCacheStats();
}

const std::vector<size_t>& Executor::part_bytes(CacheKind kind) {
  std::vector<size_t>& parts = part_bytes_[static_cast<int>(kind)];
  if (parts.empty()) parts.push_back(backend().cache->entry_bytes(kind));
  for (auto rank = static_cast<int>(parts.size()); rank < tp_size_; ++rank) {
    ask_about_cache(*transport_, rank, Command::kCacheBytes, {kind}, {}, messages_[rank]);
    messages_[rank].take(parts.emplace_back());
  }
  return parts;
}

size_t Executor::entry_bytes(CacheKind kind) {
  const std::vector<size_t>& parts = part_bytes(kind);
  return std::reduce(parts.begin(), parts.end());
}

void Executor::read(int group, CacheKind kind, int32_t index, std::span<std::byte> to) {
  for (int rank = group * tp_size_; const size_t bytes : part_bytes(kind)) {
    if (rank == 0) {
      backend().cache->copy_to_host(kind, index, to.first(bytes));
    } else {
      ask_about_cache(*transport_, rank, Command::kReadCache, {kind, index}, {}, messages_[rank]);
      std::ranges::copy(messages_[rank].take_array<std::byte>(), to.begin());
    }
    to = to.subspan(bytes);
    ++rank;
  }
}

void Executor::write(int group, CacheKind kind, int32_t index, std::span<const std::byte> from) {
  for (int rank = group * tp_size_; const size_t bytes : part_bytes(kind)) {
    if (rank == 0) {
      backend().cache->copy_from_host(kind, from.first(bytes), index);
    } else {
      ask_about_cache(*transport_, rank, Command::kWriteCache, {kind, index}, from.first(bytes),
                      messages_[rank]);
    }
    from = from.subspan(bytes);
    ++rank;
  }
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
    if (command == Command::kExpertLoad) {
      message.clear();
      for (const std::vector<int64_t>& load : runner.decoder().expert_load())
        message.put_array(std::span(load));
    } else if (command != Command::kStep) {
      answer_about_cache(command, *runner.backend().cache, message);
    } else {
      take_step(message, step);
      message.clear();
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
