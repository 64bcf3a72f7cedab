#pragma once

#include <map>
#include <tuple>

#include "backend/cuda/context.h"

namespace sluice::cuda {

// Brings each Step to the device in one copy. Steps with equal counts get equal views.
class StepUploader {
 public:
  explicit StepUploader(const Context& context);

  StepView upload(const Step& step);

 private:
  const Context& context_;
  PinnedMemory staged_;
  DeviceMemory memory_;
};

// CUDA graphs of short steps, whose kernels would take longer to launch than to run. Launches
// depend on nothing of a step but its counts, so a graph serves every step that has them.
class GraphCache {
 public:
  explicit GraphCache(const Context& context) : context_(context) {}

  void run(const void* graph_key, const StepView& step, FunctionRef<void()> launch_all);

 private:
  Graph record(FunctionRef<void()> launch_all) const;

  const Context& context_;
  // The scratch memory's size is in the key because it moves when it grows.
  std::map<std::tuple<const void*, size_t, int, int, int>, Graph> graphs_;
};

}  // namespace sluice::cuda
