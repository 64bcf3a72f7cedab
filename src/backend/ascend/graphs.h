#pragma once

#include <list>
#include <vector>

#include "backend/ascend/context.h"

namespace sluice::ascend {

// Work that has come before under the same key is recorded, and from then on replayed.
class GraphCache {
 public:
  using Key = std::vector<int64_t>;

  explicit GraphCache(Context& context) : context_(context) {}
  GraphCache(const GraphCache&) = delete;
  GraphCache& operator=(const GraphCache&) = delete;
  ~GraphCache();

  // Under one key, `work` must differ only in its tables' values and in what it `launch_patched`.
  // An empty key runs it as it is. No graph of this cache may still be running.
  void run(const Key& key, FunctionRef<void()> work);

 private:
  struct Entry {
    Key key;
    Recording recording = {};
    int memory_generation = 0;
  };

  static void forget(Entry& entry);

  Context& context_;
  std::list<Entry> entries_;  // the most recently used first
};

}  // namespace sluice::ascend
