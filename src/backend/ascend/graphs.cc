#include "backend/ascend/graphs.h"

#include <algorithm>

namespace sluice::ascend {

GraphCache::~GraphCache() {
  if (context_.stream().finish()) std::ranges::for_each(entries_, forget);
}

void GraphCache::forget(Entry& entry) {
  if (entry.recording.graph != nullptr) runtime().aclmdlRIDestroy(entry.recording.graph);
  entry.recording = {};
}

void GraphCache::run(const Key& key, FunctionRef<void()> work) {
  constexpr size_t kCapacity = 64;  // each graph takes streams, of which an NPU has some 2000
  if (key.empty() || !context_.plan().execution.graphs) return work();
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) {
    if (entries_.size() == kCapacity) {
      forget(entries_.back());
      entries_.pop_back();
    }
    entries_.push_front({key});
    return work();  // an operator loads its kernel on first use, which is not for a capture
  }
  entries_.splice(entries_.begin(), entries_, found);
  if (found->recording.graph != nullptr && found->memory_generation == context_.memory_generation())
    return context_.replay(found->recording, work);
  forget(*found);
  found->memory_generation = -1;
  context_.capture(found->recording, work);
  found->memory_generation = context_.memory_generation();
}

}  // namespace sluice::ascend
