#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/function_ref.h"
#include "engine/runner.h"
#include "sluice/engine.h"

namespace sluice {

struct Stream::Impl {
  // What the reader has been told of one request.
  struct Entry {
    std::shared_ptr<Ticket> ticket;
    int delivered = 0;
    bool asked_for_mask = false;
    bool ended = false;
  };

  Impl(Runner& runner, const std::vector<std::shared_ptr<Ticket>>& tickets, int vocabulary);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  Entry& entry(size_t index, const char* action);
  // With the mailbox's mutex held.
  std::vector<Output> take_news();
  void answer_for_mask(size_t index, FunctionRef<void(Sequence&)> answer);

  std::shared_ptr<Mailbox> mailbox;
  std::vector<Entry> entries;
  std::atomic<size_t> unfinished;
  int vocab_size;
};

}  // namespace sluice
