#include "engine/step_loop.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "engine/orders.h"
#include "engine/outputs.h"

namespace sluice {
namespace {

const ModelWeights& in_planned_formats(ModelWeights& weights, const Plan& plan) {
  plan.assign_formats(weights);
  return weights;
}

}  // namespace

StepLoop::Rank::Rank(const Limits& limits) : scheduler(limits) {
  wishes.samples.reserve(limits.max_outputs);
  wishes.rows.reserve(limits.max_outputs);
}

StepLoop::StepLoop(Checkpoint checkpoint, const Plan& plan, std::unique_ptr<Backend> backend,
                   Transport* transport, const LoadProgress& progress)
    : vocab_size_(checkpoint.spec.vocab_size),
      transport_(transport),
      backend_(std::move(backend)),
      decoder_(*backend_, checkpoint.spec, in_planned_formats(checkpoint.weights, plan),
               plan.placements(), progress),
      factory_(vocab_size_, plan.limits.max_model_len, checkpoint.sampling_defaults),
      readout_(plan.limits.max_outputs, vocab_size_),
      pacer_(plan.limits) {
  ranks_.reserve(plan.ranks);
  for (int rank = 0; rank < plan.ranks; ++rank) ranks_.emplace_back(plan.limits);
}

void StepLoop::add(Sequence& sequence) {
  const auto cost = [&](Rank& rank) { return rank.scheduler.cost_of(sequence); };
  std::ranges::min_element(ranks_, {}, cost)->scheduler.add(sequence);
}

bool StepLoop::idle() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.scheduler.idle(); });
}

void StepLoop::retire() {
  for (Rank& rank : ranks_) rank.scheduler.retire();
}

bool StepLoop::step() {
  const auto start = std::chrono::steady_clock::now();
  // Ranks step together, so a stream on any of them is slowed by the prompts of all.
  const bool is_paced =
      std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.scheduler.is_streaming(); });
  int most_rows = 0;
  int most_prompt_rows = 0;
  for (Rank& rank : ranks_) {
    rank.step = &rank.scheduler.schedule(pacer_.prompt_rows(), is_paced);
    list_wishes(rank.scheduler.scheduled(), rank.wishes);
    most_rows = std::max(most_rows, rank.step->rows());
    most_prompt_rows = std::max(most_prompt_rows, rank.scheduler.prompt_rows());
  }
  if (most_rows == 0) return false;
  for (Rank& rank : ranks_) rank.step->most_rows = most_rows;
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.clear();
    message_.put(Order::kStep);
    put_step(*ranks_[rank].step, ranks_[rank].wishes, message_);
    message_.send(*transport_, rank);
  }

  Rank& front = ranks_.front();
  complete(front, readout_.read(*backend_, decoder_.forward(*front.step), front.wishes));
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.receive(*transport_, rank);
    complete(ranks_[rank], take_readings(message_));
  }
  ++steps_;
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  pacer_.observe(most_prompt_rows, taken.count());
  return true;
}

void StepLoop::complete(Rank& rank, const Readings& readings) {
  generated_tokens_ += deliver(rank.scheduler.scheduled(), rank.wishes, readings, vocab_size_);
  rank.scheduler.complete();
}

EngineStats StepLoop::stats() const {
  EngineStats stats;
  stats.steps = steps_;
  stats.generated_tokens = generated_tokens_;
  for (const Rank& rank : ranks_) rank.scheduler.add_stats_to(stats);
  return stats;
}

std::vector<std::vector<int64_t>> StepLoop::expert_load() {
  std::vector<std::vector<int64_t>> load = decoder_.expert_load();
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.clear();
    message_.put(Order::kExpertLoad);
    message_.send(*transport_, rank);
    message_.receive(*transport_, rank);
    for (std::vector<int64_t>& layer : load)
      std::ranges::transform(layer, message_.take_array<int64_t>(), layer.begin(), std::plus());
  }
  return load;
}

}  // namespace sluice
