#pragma once

#include <utility>

#include "backend/backend.h"
#include "model/decoder.h"

namespace sluice {

// The model on one rank's device: runs a step, and takes from its logits what the step asks for.
class ModelRunner {
 public:
  // The back end must have been made for this plan.
  ModelRunner(Checkpoint checkpoint, const Plan& plan, Backend backend,
              const LoadProgress& progress = {})
      : backend_(std::move(backend)), decoder_(backend_, checkpoint, plan, progress) {
    backend_.sampler->reserve(plan.vocab_size, plan.limits.max_outputs);
  }
  ModelRunner(const ModelRunner&) = delete;
  ModelRunner& operator=(const ModelRunner&) = delete;
  // Freeing the weights waits for the device, which may be waiting for a lost rank until these go.
  ~ModelRunner() {
    backend_.collectives.reset();
    backend_.experts.reset();
  }

  // These two are as the Sampler's.
  void submit(const Step& step) { backend_.sampler->submit(decoder_.forward(step), step); }
  Samples collect() {
    const Samples samples = backend_.sampler->collect();
    backend_.experts->check_ranks();
    return samples;
  }

  const Backend& backend() const { return backend_; }
  const Decoder& decoder() const { return decoder_; }

 private:
  Backend backend_;
  Decoder decoder_;
};

}  // namespace sluice
