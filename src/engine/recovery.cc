#include "engine/recovery.h"

#include <iostream>

#include "base/text.h"

namespace sluice {
namespace {

// With no finished step, quiet minute or failed request between them.
constexpr int kMaxLossesInARow = 10;

}  // namespace

void Recovery::run(EngineCore& core, std::string cause,
                   FunctionRef<void(const std::string&)> report, FunctionRef<void()> poll) {
  ranks_.require_replaceable(cause);
  const bool has_culprit = core.scheduler.recover(ranks_.lost_rank_was_killed());
  const int64_t steps = core.scheduler.stats().steps;
  if (has_culprit || steps > steps_ || Clock::now() - end_ > std::chrono::minutes(1))
    losses_in_a_row_ = 0;
  while (++losses_in_a_row_ < kMaxLossesInARow) {
    std::cerr << concat("sluice: ", cause, "; starting a new worker\n");
    report(cause);
    try {
      ranks_.replace_lost_ranks(*core.executor, plan_, poll);
      steps_ = steps;
      end_ = Clock::now();
      return;
    } catch (const DeviceError& error) {
      cause = error.what();
    }
    ranks_.require_replaceable(cause);
  }
  throw DeviceError(concat(cause, "; a rank has been lost ", kMaxLossesInARow,
                           " times in a row, so none is started"));
}

}  // namespace sluice
