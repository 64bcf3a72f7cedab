#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/function_ref.h"
#include "engine/engine_thread.h"
#include "sluice/engine.h"

namespace sluice {

struct Stream::Impl {
  // What the reader has been told of one request.
  struct Entry {
    std::shared_ptr<RequestState> state;
    int delivered = 0;
    bool asked_for_mask = false;
    bool ended = false;
  };

  Impl(EngineThread& thread, const std::vector<std::shared_ptr<RequestState>>& states,
       const Plan& plan);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  Entry& entry(size_t index, const char* action);
  // With the shared mutex held.
  std::vector<Output> take_outputs();
  void set_mask(size_t index, FunctionRef<void(Sequence&)> answer);

  std::shared_ptr<SharedState> shared;
  std::vector<Entry> entries;
  std::atomic<size_t> unfinished;
  int vocab_size;
  int max_drafts;
};

}  // namespace sluice
