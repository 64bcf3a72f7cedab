#include "moe/exchange.h"

#include <algorithm>

#include "base/numbers.h"
#include "moe/rounds.h"

namespace sluice {

Exchange::Exchange(const ExchangeShape& shape, Transport* transport, bool fused, ExchangeLog& log)
    : shape_(shape),
      transport_(transport),
      fused_(fused),
      log_(log),
      queues_(shape.moe.experts + 1, shape.max_pairs(), rank()),
      dispatcher_(shape, transport, queues_, log) {
  rows_.reserve(shape.max_pairs());
  batches_.reserve(shape.max_pairs());
}

void Exchange::run(const ExchangeCall& call) {
  for_each_round(call.tokens, call.max_rank_tokens, shape_.round_tokens(), [&](const Round& round) {
    dispatcher_.begin_round(call, round.first_row, round.first_row + round.rows);
    fused_ ? run_fused_round(call) : run_unfused_round(call);
  });
}

void Exchange::reset() {
  queues_ = ExpertQueues(shape_.moe.experts + 1, shape_.max_pairs(), rank());
  dispatcher_.reset();
  batches_.clear();
  rows_.clear();
}

// Messages move between short waves of batches. A rank on its own needs only one wave.
void Exchange::run_fused_round(const ExchangeCall& call) {
  const size_t wave = shape_.ranks == 1 ? SIZE_MAX : call.worker.batches_at_once();
  const auto has_work_or_is_done = [&] {
    dispatcher_.move_rows();
    dispatcher_.move_results();
    return !queues_.empty() || (dispatcher_.rows_are_done() && dispatcher_.results_are_done());
  };
  for (wait_until(has_work_or_is_done); !queues_.empty(); wait_until(has_work_or_is_done)) {
    choose_batches(call, wave);
    compute_batches(call);
  }
}

void Exchange::run_unfused_round(const ExchangeCall& call) {
  wait_until([&] {
    dispatcher_.move_rows();
    return dispatcher_.rows_are_done();
  });
  choose_batches(call, SIZE_MAX);
  compute_batches(call);
  wait_until([&] {
    dispatcher_.move_results();
    return dispatcher_.results_are_done();
  });
}

// An expert that has all its rows has its weights read only once. Of those, the ones with remote
// tokens go first, so that this rank's own work is left to hide their results' way home.
void Exchange::choose_batches(const ExchangeCall& call, size_t limit) {
  const int shared = shape_.moe.experts;
  for (const bool wants_remote : {true, false}) {
    for (int expert = 0; expert < shared && batches_.size() < limit; ++expert) {
      if (queues_.size(expert) > 0 && queues_.has_remote_rows(expert) == wants_remote &&
          dispatcher_.has_all_rows_for(expert))
        add_batches(call, expert, limit);
    }
  }
  add_batches(call, shared, limit);
  if (!batches_.empty()) return;

  // Rather than idle, start on the fullest queue, though its expert may have to run again.
  int fullest = 0;
  for (int expert = 1; expert < shared; ++expert) {
    if (queues_.size(expert) >= queues_.size(fullest)) fullest = expert;
  }
  add_batches(call, fullest, 1);
}

void Exchange::add_batches(const ExchangeCall& call, int expert, size_t limit) {
  while (queues_.size(expert) > 0 && batches_.size() < limit) {
    const int waiting = queues_.size(expert);
    const int count = ceil_div(waiting, ceil_div(waiting, call.worker.max_batch_rows()));
    for (int row = 0; row < count; ++row) {
      const Pair pair = queues_.pop(expert);
      uint16_t* const result = pair.source == rank()
                                   ? call.results + size_t{1} * pair.number * shape_.hidden_size
                                   : dispatcher_.result_for(pair);
      rows_.push_back({pair.input, result});
    }
    batches_.push_back({expert, std::span(rows_).last(count)});
  }
}

void Exchange::compute_batches(const ExchangeCall& call) {
  const ExchangeLog::Timer timer(log_, "compute", static_cast<int>(rows_.size()));
  if (!batches_.empty()) call.worker.compute(batches_);
  batches_.clear();
  rows_.clear();
}

void Exchange::wait_until(FunctionRef<bool()> done) {
  if (done()) return;
  const ExchangeLog::Timer timer(log_, "wait");
  transport_->wait_until(done);
}

int64_t exchange_buffer_bytes(const ModelSpec& spec, const MoePlan& /*moe*/, int ranks,
                              int max_rows) {
  constexpr int64_t kQueueBytes = 4 << 20;  // for messages from each other rank
  const int64_t remote_rows = std::min<int64_t>(kMaxRemoteTokens, int64_t{ranks - 1} * max_rows);
  // A remote token's input, and at the worst skew a result for each of its experts.
  return (ranks - 1) * kQueueBytes + remote_rows * spec.hidden_size * (4 + 2 * spec.moe.top_k);
}

}  // namespace sluice
