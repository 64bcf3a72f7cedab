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

  // Runs a step of the model, and any of the MTP head. False if no sequence can go on. It allocates
  // only for steps and messages that outgrow all before them.
  bool iterate() {
    std::span<const Step> steps = scheduler.schedule();
    if (steps.empty()) return false;
    for (; !steps.empty(); steps = scheduler.update(executor->collect())) executor->submit(steps);
    return true;
  }

  const SequenceFactory factory;
  Scheduler scheduler;
  const std::unique_ptr<Executor> executor;
};

}  // namespace sluice
