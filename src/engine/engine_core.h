#pragma once

#include <memory>

#include "executor/executor.h"
#include "scheduler/scheduler.h"
#include "scheduler/sequence_factory.h"

namespace sluice {

// A scheduler joined to an executor. One thread drives it, but any may use the factory.
struct EngineCore {
  EngineCore(const Plan& plan, std::unique_ptr<Executor> loaded)
      : factory(plan), scheduler(plan), executor(std::move(loaded)) {}

  // Runs a step of the model, and any of the MTP head. False if no sequence can go on. It may leave
  // the next step running. It allocates only for steps and messages that outgrow all before them.
  bool iterate() {
    if (!scheduler.is_ahead() && !submit(scheduler.schedule())) return false;
    submit(scheduler.schedule_ahead());
    while (submit(scheduler.update(executor->collect()))) continue;
    return true;
  }

  const SequenceFactory factory;
  Scheduler scheduler;
  const std::unique_ptr<Executor> executor;

 private:
  bool submit(std::span<const Step> steps) const {
    if (!steps.empty()) executor->submit(steps);
    return !steps.empty();
  }
};

}  // namespace sluice
