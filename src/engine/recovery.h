#pragma once

#include "engine/engine_core.h"
#include "executor/rank_group.h"

namespace sluice {

// Brings an engine back after it has lost a rank, unless that keeps happening.
class Recovery {
 public:
  Recovery(RankGroup& ranks, const Plan& plan) : ranks_(ranks), plan_(plan) {}

  // Call when the executor has thrown. `report` gets each cause before a worker is started for it,
  // and `poll` may throw to give up. Throws DeviceError if the engine cannot go on.
  void run(EngineCore& core, std::string cause, FunctionRef<void(const std::string&)> report,
           FunctionRef<void()> poll);

 private:
  RankGroup& ranks_;
  const Plan& plan_;
  int losses_in_a_row_ = 0;
  int64_t steps_ = 0;  // these two, at the end of the latest recovery
  Clock::time_point end_;
};

}  // namespace sluice
