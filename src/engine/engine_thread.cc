#include "engine/engine_thread.h"

#include <algorithm>

#include "base/progress.h"
#include "base/text.h"

namespace sluice {

EngineThread::~EngineThread() {
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->closing = true;
    shared_->wake();
  }
  thread_.join();
}

void EngineThread::submit(std::span<const std::shared_ptr<RequestState>> states) {
  const std::lock_guard lock(shared_->mutex);
  if (!shared_->failure.empty()) throw DeviceError(shared_->failure);
  const int64_t present = std::ssize(active_) + std::ssize(shared_->arrivals);
  if (max_requests_ && std::ssize(states) > *max_requests_) {
    throw RequestError(concat(states.size(),
                              " requests at once can never fit: max_num_seqs and "
                              "max_queued_requests together allow ",
                              *max_requests_));
  }
  if (max_requests_ && present + std::ssize(states) > *max_requests_) {
    throw QueueFullError(concat("the queue is full: ", present, " requests run or wait, and ",
                                *max_requests_, " may"));
  }
  shared_->arrivals.insert(shared_->arrivals.end(), states.begin(), states.end());
  shared_->wake();
  for (const auto& state : states) {
    if (state->wants_mask && state->on_output) state->on_output();
  }
}

std::vector<std::vector<int64_t>> EngineThread::expert_load() {
  Lock lock(shared_->mutex);
  shared_->wants_load = true;
  shared_->wake();
  shared_->progressed.wait(lock, [&] { return !shared_->wants_load || !shared_->failure.empty(); });
  if (!shared_->failure.empty()) throw DeviceError(shared_->failure);
  return shared_->expert_load;
}

EngineStats EngineThread::stats() const {
  const std::lock_guard lock(shared_->mutex);
  EngineStats stats = shared_->stats;
  stats.waiting += static_cast<int>(shared_->arrivals.size());
  stats.failure = shared_->failure;
  stats.recovering = shared_->recovering;
  stats.rank_restarts = shared_->rank_restarts;
  if (const auto since = shared_->busy_since) stats.step_seconds = seconds_since(*since);
  return stats;
}

void EngineThread::serve() {
  std::string failure;
  try {
    for (bool stepped = false;;) {
      try {
        if (!process_requests(/*is_stuck=*/!stepped)) break;
        core_.executor->check_ranks();
        stepped = core_.iterate();
      } catch (const DeviceError& error) {
        if (recovery_ == nullptr) throw;
        recover(error.what());
        stepped = true;
      }
    }
    while (core_.scheduler.work_on_disk(/*is_beside_steps=*/false)) note_progress();
  } catch (const std::exception& error) {
    failure = std::string("the engine has stopped: ") + error.what();
  }
  const std::lock_guard lock(shared_->mutex);
  if (!shared_->closing) shared_->failure = failure;
  shared_->recovering.clear();
  end_all();
}

void EngineThread::recover(const std::string& cause) {
  const auto report = [&](const std::string& lost) {
    const std::lock_guard lock(shared_->mutex);
    shared_->recovering = lost;
    ++shared_->rank_restarts;
    shared_->busy_since.reset();
    publish();
  };
  // The scheduler is between steps, so requests can still come and be cancelled.
  recovery_->run(core_, cause, report, [&] {
    const std::lock_guard lock(shared_->mutex);
    if (shared_->closing) throw Error("it was closed");
    if (std::exchange(shared_->has_work, false)) take_arrivals();
  });
  const std::lock_guard lock(shared_->mutex);
  shared_->recovering.clear();
}

void EngineThread::end_all() {
  for (auto* states : {&active_, &shared_->arrivals}) {
    for (const auto& state : *states) {
      state->finish_reason =
          shared_->failure.empty() ? FinishReason::kCancelled : FinishReason::kError;
      state->error = shared_->failure.c_str();
      state->wants_mask = false;
      if (state->on_output) state->on_output();
    }
    states->clear();
  }
  shared_->stats.running = shared_->stats.waiting = 0;
  shared_->busy_since.reset();
  shared_->progressed.notify_all();
}

bool EngineThread::process_requests(bool is_stuck) {
  Lock lock(shared_->mutex);
  const auto now = Clock::now();
  const auto last_step = now - std::exchange(shared_->busy_since, std::nullopt).value_or(now);
  note_progress();
  while (is_stuck && !shared_->has_work) {
    shared_->work_arrived.wait_for(lock, std::chrono::milliseconds(250));
    note_progress();  // having nothing to do is no stall
    core_.executor->check_ranks();
  }
  shared_->has_work = false;
  take_arrivals();
  await_masks(lock, last_step);
  shared_->busy_since = Clock::now();
  if (shared_->wants_load) report_expert_load(lock);
  return !shared_->closing;
}

void EngineThread::take_arrivals() {
  for (const auto& state : shared_->arrivals) {
    active_.push_back(state);
    core_.scheduler.add(*state->sequence);
  }
  shared_->arrivals.clear();
  core_.scheduler.free_finished();
  publish();
}

void EngineThread::publish() {
  shared_->stats = core_.scheduler.stats();
  if (core_.image_encoder) shared_->stats.encoded_images = core_.image_encoder->encoded_images();
  const ExpertCacheStats experts = core_.executor->expert_cache_stats();
  shared_->stats.expert_uses = experts.uses;
  shared_->stats.expert_reads = experts.reads;
  asked_for_masks_.clear();
  std::erase_if(active_, [&](const std::shared_ptr<RequestState>& state) {
    const Sequence& sequence = *state->sequence;
    const int generated = sequence.length() - sequence.prompt_length;
    if (sequence.finished() ? sequence.is_in_flight : generated == state->published) return false;
    state->published = generated;
    state->finish_reason = sequence.finish_reason;
    state->error = sequence.error;
    state->wants_mask = !sequence.finished() && sequence.awaits_mask();
    if (state->wants_mask) {
      asked_for_masks_.push_back(state.get());
      state->drafts.assign(sequence.tokens.begin() + sequence.length(), sequence.tokens.end());
    }
    if (state->on_output) state->on_output();
    return sequence.finished();
  });
  shared_->progressed.notify_all();
}

// A usual mask takes far less than a step, and is worth a short wait. A sequence whose mask is
// later than that sits a step out, so a costly grammar slows the others only a little.
void EngineThread::await_masks(Lock& lock, Clock::duration last_step) {
  using std::chrono_literals::operator""ms;
  if (asked_for_masks_.empty()) return;
  const auto grace = std::clamp<Clock::duration>(last_step / 8, 1ms, 20ms);
  shared_->work_arrived.wait_for(lock, grace, [&] {
    return std::ranges::none_of(asked_for_masks_, &RequestState::wants_mask);
  });
}

// Without the lock, since a rank that has stopped keeps the others waiting.
void EngineThread::report_expert_load(Lock& lock) {
  lock.unlock();
  auto load = core_.executor->expert_load();
  lock.lock();
  shared_->expert_load = std::move(load);
  shared_->wants_load = false;
  shared_->progressed.notify_all();
}

}  // namespace sluice
