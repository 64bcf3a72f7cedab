#include "engine/runner.h"

namespace sluice {

Runner::~Runner() {
  {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->closing = true;
  }
  mailbox_->work_arrived.notify_one();
  thread_.join();
}

void Runner::submit(std::span<const std::shared_ptr<Ticket>> tickets) {
  {
    const std::lock_guard lock(mailbox_->mutex);
    if (!mailbox_->failure.empty()) throw DeviceError(mailbox_->failure);
    mailbox_->arrivals.insert(mailbox_->arrivals.end(), tickets.begin(), tickets.end());
  }
  mailbox_->work_arrived.notify_one();
}

std::vector<std::vector<int64_t>> Runner::expert_load() {
  std::unique_lock lock(mailbox_->mutex);
  mailbox_->wants_load = true;
  mailbox_->work_arrived.notify_one();
  mailbox_->progressed.wait(lock,
                            [&] { return !mailbox_->wants_load || !mailbox_->failure.empty(); });
  if (!mailbox_->failure.empty()) throw DeviceError(mailbox_->failure);
  return mailbox_->expert_load;
}

void Runner::serve() {
  try {
    while (exchange()) loop_.step();
  } catch (const std::exception& error) {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->failure = std::string("the engine has stopped: ") + error.what();
  }
  const std::lock_guard lock(mailbox_->mutex);
  for (const auto* tickets : {&live_, &mailbox_->arrivals}) {
    for (const auto& ticket : *tickets) {
      ticket->finish_reason =
          mailbox_->failure.empty() ? FinishReason::kCancelled : FinishReason::kError;
      ticket->error = mailbox_->failure.c_str();
    }
  }
  mailbox_->progressed.notify_all();
}

bool Runner::exchange() {
  std::unique_lock lock(mailbox_->mutex);
  loop_.retire();
  publish();
  mailbox_->work_arrived.wait(lock, [&] {
    return mailbox_->closing || !live_.empty() || !mailbox_->arrivals.empty() ||
           mailbox_->wants_load;
  });
  if (mailbox_->wants_load) {
    mailbox_->expert_load = loop_.expert_load();
    mailbox_->wants_load = false;
    mailbox_->progressed.notify_all();
  }
  for (const auto& ticket : mailbox_->arrivals) {
    live_.push_back(ticket);
    loop_.add(*ticket->sequence);
  }
  mailbox_->arrivals.clear();
  return !mailbox_->closing;
}

void Runner::publish() {
  std::erase_if(live_, [](const std::shared_ptr<Ticket>& ticket) {
    const Sequence& sequence = *ticket->sequence;
    ticket->published = sequence.length() - sequence.prompt_length;
    ticket->finish_reason = sequence.finish_reason;
    ticket->error = sequence.error;
    return sequence.finished();
  });
  mailbox_->progressed.notify_all();
}

}  // namespace sluice
