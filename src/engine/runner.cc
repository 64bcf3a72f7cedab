#include "engine/runner.h"

#include <algorithm>

#include "base/progress.h"
#include "base/text.h"

namespace sluice {

Runner::~Runner() {
  {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->closing = true;
    mailbox_->nudge();
  }
  thread_.join();
}

void Runner::submit(std::span<const std::shared_ptr<Ticket>> tickets) {
  const std::lock_guard lock(mailbox_->mutex);
  if (!mailbox_->failure.empty()) throw DeviceError(mailbox_->failure);
  const int64_t present = std::ssize(live_) + std::ssize(mailbox_->arrivals);
  if (most_requests_ && std::ssize(tickets) > *most_requests_) {
    throw RequestError(concat(tickets.size(),
                              " requests at once can never fit: max_num_seqs and "
                              "max_queued_requests together allow ",
                              *most_requests_));
  }
  if (most_requests_ && present + std::ssize(tickets) > *most_requests_) {
    throw QueueFullError(concat("the queue is full: ", present, " requests run or wait, and ",
                                *most_requests_, " may"));
  }
  mailbox_->arrivals.insert(mailbox_->arrivals.end(), tickets.begin(), tickets.end());
  mailbox_->nudge();
  for (const auto& ticket : tickets) {
    if (ticket->wants_mask && ticket->on_news) ticket->on_news();
  }
}

std::vector<std::vector<int64_t>> Runner::expert_load() {
  Lock lock(mailbox_->mutex);
  mailbox_->wants_load = true;
  mailbox_->nudge();
  mailbox_->progressed.wait(lock,
                            [&] { return !mailbox_->wants_load || !mailbox_->failure.empty(); });
  if (!mailbox_->failure.empty()) throw DeviceError(mailbox_->failure);
  return mailbox_->expert_load;
}

EngineStats Runner::stats() const {
  const std::lock_guard lock(mailbox_->mutex);
  EngineStats stats = mailbox_->stats;
  stats.waiting += static_cast<int>(mailbox_->arrivals.size());
  stats.failure = mailbox_->failure;
  if (const auto since = mailbox_->busy_since)
    stats.step_seconds = std::chrono::duration<double>(Mailbox::Clock::now() - *since).count();
  return stats;
}

void Runner::serve() {
  std::string failure;
  try {
    for (bool stepped = false; exchange(/*is_stuck=*/!stepped);) stepped = loop_.step();
  } catch (const std::exception& error) {
    failure = std::string("the engine has stopped: ") + error.what();
  }
  const std::lock_guard lock(mailbox_->mutex);
  mailbox_->failure = failure;
  end_all();
}

void Runner::end_all() {
  for (auto* tickets : {&live_, &mailbox_->arrivals}) {
    for (const auto& ticket : *tickets) {
      ticket->finish_reason =
          mailbox_->failure.empty() ? FinishReason::kCancelled : FinishReason::kError;
      ticket->error = mailbox_->failure.c_str();
      ticket->wants_mask = false;
      if (ticket->on_news) ticket->on_news();
    }
    tickets->clear();
  }
  mailbox_->stats.running = mailbox_->stats.waiting = 0;
  mailbox_->busy_since.reset();
  mailbox_->progressed.notify_all();
}

bool Runner::exchange(bool is_stuck) {
  Lock lock(mailbox_->mutex);
  const auto now = Mailbox::Clock::now();
  const auto last_step = now - std::exchange(mailbox_->busy_since, std::nullopt).value_or(now);
  note_progress();
  while (is_stuck && !mailbox_->nudged) {
    mailbox_->work_arrived.wait_for(lock, std::chrono::seconds(1));
    note_progress();  // having nothing to do is no stall
  }
  mailbox_->nudged = false;

  for (const auto& ticket : mailbox_->arrivals) {
    live_.push_back(ticket);
    loop_.add(*ticket->sequence);
  }
  mailbox_->arrivals.clear();
  loop_.retire();
  publish();
  await_masks(lock, last_step);
  mailbox_->busy_since = Mailbox::Clock::now();
  if (mailbox_->wants_load) answer_for_load(lock);
  return !mailbox_->closing;
}

void Runner::publish() {
  mailbox_->stats = loop_.stats();
  asked_for_masks_.clear();
  std::erase_if(live_, [&](const std::shared_ptr<Ticket>& ticket) {
    const Sequence& sequence = *ticket->sequence;
    const int generated = sequence.length() - sequence.prompt_length;
    if (generated == ticket->published && !sequence.finished()) return false;
    ticket->published = generated;
    ticket->finish_reason = sequence.finish_reason;
    ticket->error = sequence.error;
    ticket->wants_mask = !sequence.finished() && sequence.awaits_mask();
    if (ticket->wants_mask) asked_for_masks_.push_back(ticket.get());
    if (ticket->on_news) ticket->on_news();
    return sequence.finished();
  });
  mailbox_->progressed.notify_all();
}

// A usual mask takes far less than a step, and is worth a short wait. A sequence whose mask is
// later than that sits a step out, so a costly grammar slows the others only a little.
void Runner::await_masks(Lock& lock, Mailbox::Clock::duration last_step) {
  using std::chrono_literals::operator""ms;
  if (asked_for_masks_.empty()) return;
  const auto grace = std::clamp<Mailbox::Clock::duration>(last_step / 8, 1ms, 20ms);
  mailbox_->work_arrived.wait_for(
      lock, grace, [&] { return std::ranges::none_of(asked_for_masks_, &Ticket::wants_mask); });
}

// Without the lock, since a rank that has stopped keeps the others waiting.
void Runner::answer_for_load(Lock& lock) {
  lock.unlock();
  auto load = loop_.expert_load();
  lock.lock();
  mailbox_->expert_load = std::move(load);
  mailbox_->wants_load = false;
  mailbox_->progressed.notify_all();
}

}  // namespace sluice
