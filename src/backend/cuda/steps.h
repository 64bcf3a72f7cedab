#pragma once

#include <array>
#include <list>
#include <tuple>

#include "backend/cuda/context.h"

namespace sluice::cuda {

// Brings each Step to the device in one copy. Steps with equal counts get equal views.
class StepUploader {
 public:
  explicit StepUploader(const Context& context);

  StepView upload(const Step& step);

 private:
  // Two take turns, since the step before may still be waiting for its copy.
  struct Staging {
    PinnedMemory memory;
    Event copied = make_event();
  };

  const Context& context_;
  std::array<Staging, 2> stagings_;
  DeviceMemory memory_;
};

// CUDA graphs of short steps, whose kernels would take longer to launch than to run. Launches
// depend on nothing of a step but its counts, so a graph serves every step that has them.
class GraphCache {
 public:
  explicit GraphCache(const Context& context, size_t capacity = 128)
      : context_(context), capacity_(capacity) {}

  void run(const void* graph_key, const StepView& step, FunctionRef<void()> launch_all);
  void clear() { graphs_.clear(); }

 private:
  struct Entry {
    // The scratch memory's size is in the key because it moves when it grows.
    std::tuple<const void*, size_t, int, int, int> key;
    Graph graph;
  };

  Graph record(FunctionRef<void()> launch_all) const;

  const Context& context_;
  size_t capacity_;
  std::list<Entry> graphs_;  // the most recently used first
};

}  // namespace sluice::cuda
