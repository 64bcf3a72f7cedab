#pragma once

#include <memory>

#include "engine/image_encoder.h"
#include "executor/executor.h"
#include "scheduler/scheduler.h"
#include "scheduler/sequence_factory.h"

namespace sluice {

// A scheduler joined to an executor. One thread drives it, but any may use the factory.
struct EngineCore {
  EngineCore(const Plan& plan, std::unique_ptr<Executor> loaded)
      : factory(plan), scheduler(plan), executor(std::move(loaded)) {}

  // Runs a step of the model, any of the MTP head, and a slice of an image's encoding and of the
  // disk's work. False if nothing can go on. It may leave the next step running. It allocates only
  // for images and disks, and for steps and messages that outgrow all before them.
  bool iterate() {
    if (!scheduler.is_ahead() && !submit(scheduler.schedule())) {
      const bool has_encoded = encode_images();
      return scheduler.work_on_disk(has_encoded) || has_encoded;
    }
    submit(scheduler.schedule_ahead());
    while (submit(scheduler.update(executor->collect()))) continue;
    encode_images();
    scheduler.work_on_disk(/*is_beside_steps=*/true);
    return true;
  }

  const SequenceFactory factory;
  Scheduler scheduler;
  const std::unique_ptr<Executor> executor;
  std::unique_ptr<ImageEncoder> image_encoder;  // must be set if the plan has `vision`

 private:
  bool encode_images() {
    const std::vector<SequenceImage*> wanted = scheduler.take_wanted_images();
    if (!wanted.empty()) image_encoder->serve(wanted);
    return !wanted.empty();
  }

  bool submit(std::span<const Step> steps) const {
    if (!steps.empty()) executor->submit(steps);
    return !steps.empty();
  }
};

}  // namespace sluice
