#include "moe/exchange.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice {

Exchange::Exchange(const ExchangeShape& shape, Transport* transport, bool fused, ExchangeLog& log)
    : shape_(shape),
      transport_(transport),
      fused_(fused),
      log_(log),
      queues_(shape.moe.experts + 1, shape.most_pairs(), rank()),
      traffic_(shape, transport, queues_, log) {
  rows_.reserve(shape.most_pairs());
  batches_.reserve(shape.most_pairs());
}

void Exchange::run(const ExchangeCall& call) {
  int done = 0;
  do {
    const int end = std::min(call.tokens, done + shape_.round_tokens());
    traffic_.begin_round(call, done, end);
    done = end;
    fused_ ? run_fused_round(call) : run_unfused_round(call);
  } while (traffic_.any_rank_has_more());
}

// Messages move between short waves of batches. A rank on its own needs only one wave.
void Exchange::run_fused_round(const ExchangeCall& call) {
  const size_t wave = shape_.ranks == 1 ? SIZE_MAX : call.worker.batches_at_once();
  const auto has_work_or_is_done = [&] {
    traffic_.move_rows();
    traffic_.move_results();
    return !queues_.empty() || (traffic_.rows_are_done() && traffic_.results_are_done());
  };
  for (wait_until(has_work_or_is_done); !queues_.empty(); wait_until(has_work_or_is_done)) {
    choose_batches(call, wave);
    compute_batches(call);
  }
}

void Exchange::run_unfused_round(const ExchangeCall& call) {
  wait_until([&] {
    traffic_.move_rows();
    return traffic_.rows_are_done();
  });
  choose_batches(call, SIZE_MAX);
  compute_batches(call);
  wait_until([&] {
    traffic_.move_results();
    return traffic_.results_are_done();
  });
}

// An expert that has all its rows has its weights read only once. Of those, the ones with guests go
// first, so that this rank's own work is left to hide their results' way home.
void Exchange::choose_batches(const ExchangeCall& call, size_t most) {
  const int shared = shape_.moe.experts;
  for (const bool wants_guests : {true, false}) {
    for (int expert = 0; expert < shared && batches_.size() < most; ++expert) {
      if (queues_.size(expert) > 0 && queues_.has_guests(expert) == wants_guests &&
          traffic_.has_all_rows_for(expert))
        add_batches(call, expert, most);
    }
  }
  add_batches(call, shared, most);
  if (!batches_.empty()) return;

  // Rather than idle, start on the fullest queue, though its expert may have to run again.
  int fullest = 0;
  for (int expert = 1; expert < shared; ++expert) {
    if (queues_.size(expert) >= queues_.size(fullest)) fullest = expert;
  }
  add_batches(call, fullest, 1);
}

void Exchange::add_batches(const ExchangeCall& call, int expert, size_t most) {
  while (queues_.size(expert) > 0 && batches_.size() < most) {
    const int waiting = queues_.size(expert);
    const int count = ceil_div(waiting, ceil_div(waiting, call.worker.most_batch_rows()));
    for (int row = 0; row < count; ++row) {
      const Pair pair = queues_.pop(expert);
      uint16_t* const result = pair.source == rank()
                                   ? call.results + size_t{1} * pair.number * shape_.hidden_size
                                   : traffic_.result_for(pair);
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

}  // namespace sluice
