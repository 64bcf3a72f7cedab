#include "sluice/engine.h"

#include <utility>

#include "backend/devices.h"
#include "base/text.h"
#include "comm/mpi_transport.h"
#include "engine/rank_group.h"
#include "engine/runner.h"

namespace sluice {

struct Stream::Impl {
  struct Entry {
    std::shared_ptr<Ticket> ticket;
    int delivered = 0;
    bool ended = false;
  };

  Impl(Runner& runner, const std::vector<std::shared_ptr<Ticket>>& tickets)
      : mailbox(runner.mailbox()), unfinished(tickets.size()) {
    for (const auto& ticket : tickets) entries.push_back({ticket});
    runner.submit(tickets);
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    for (const Entry& entry : entries) entry.ticket->sequence->cancelled = true;
  }

  std::vector<Output> take_news() {
    std::vector<Output> news;
    for (size_t index = 0; index < entries.size(); ++index) {
      Entry& entry = entries[index];
      const Ticket& ticket = *entry.ticket;
      const bool finished = ticket.finish_reason != FinishReason::kNone;
      if (entry.ended || (entry.delivered == ticket.published && !finished)) continue;
      news.push_back({.index = index,
                      .tokens = {ticket.output + entry.delivered, ticket.output + ticket.published},
                      .finish_reason = ticket.finish_reason,
                      .error = ticket.error});
      entry.delivered = ticket.published;
      entry.ended = finished;
      if (finished) --unfinished;
    }
    return news;
  }

  std::shared_ptr<Mailbox> mailbox;
  std::vector<Entry> entries;
  std::atomic<size_t> unfinished;
};

Stream::Stream(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

std::vector<Output> Stream::next(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds kLongestWait =
      std::chrono::hours(24 * 365);  // longer overflows
  std::vector<Output> news;
  std::unique_lock lock(impl_->mailbox->mutex);
  impl_->mailbox->progressed.wait_for(lock, std::min(timeout, kLongestWait), [&] {
    news = impl_->take_news();
    return !news.empty() || done();
  });
  return news;
}

bool Stream::done() const { return impl_->unfinished == 0; }

void Stream::cancel(size_t index) {
  if (index >= impl_->entries.size()) {
    throw RequestError(concat("cannot cancel request ", index, " of ", impl_->entries.size()));
  }
  impl_->entries[index].ticket->sequence->cancelled = true;
}

struct Engine::Impl {
  Impl(Checkpoint checkpoint, const EngineOptions& options, const LoadProgress& progress)
      : vocab_size(checkpoint.spec.vocab_size),
        ranks(checkpoint, options),
        plan(make_plan(checkpoint, ranks.device(), ranks.options())),
        loop(ranks.load(std::move(checkpoint), ranks.options(), plan, progress)) {
    const ScopedAffinity pinned = ranks.pin_to_front_node();
    runner = std::make_unique<Runner>(*loop);
  }

  int vocab_size;
  RankGroup ranks;
  Plan plan;
  std::unique_ptr<StepLoop> loop;
  std::unique_ptr<Runner> runner;
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options,
               const LoadProgress& progress)
    : impl_(std::make_unique<Impl>(open_checkpoint(model), options, progress)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Stream Engine::submit(std::vector<Request> requests) {
  std::vector<std::shared_ptr<Ticket>> tickets;
  for (Request& request : requests) {
    try {
      tickets.push_back(
          std::make_shared<Ticket>(impl_->loop->factory().to_generate(std::move(request))));
    } catch (const RequestError& error) {
      if (requests.size() == 1) throw;
      throw RequestError(concat("request ", tickets.size(), ": ", error.what()));
    }
  }
  return Stream(std::make_unique<Stream::Impl>(*impl_->runner, tickets));
}

std::vector<Output> Engine::generate(std::vector<Request> requests) {
  std::vector<Output> outputs(requests.size());
  for (Stream stream = submit(std::move(requests)); !stream.done();) {
    for (Output& news : stream.next()) {
      Output& output = outputs[news.index];
      output.tokens.insert(output.tokens.end(), news.tokens.begin(), news.tokens.end());
      news.tokens = std::move(output.tokens);
      output = std::move(news);
    }
  }
  return outputs;
}

std::vector<float> Engine::logits(const std::vector<Token>& tokens,
                                  const std::function<void()>& poll) {
  constexpr std::chrono::milliseconds kPollInterval(50);
  std::vector<float> logits;
  const std::vector tickets = {
      std::make_shared<Ticket>(impl_->loop->factory().to_score(tokens, logits))};
  for (Stream stream(std::make_unique<Stream::Impl>(*impl_->runner, tickets)); !stream.done();) {
    try {
      if (poll) poll();
    } catch (...) {
      stream.cancel(0);
      while (!stream.done()) stream.next();  // the step in flight still writes to `logits`
      throw;
    }
    for (const Output& news : stream.next(kPollInterval)) {
      if (news.finish_reason == FinishReason::kError) throw RequestError(news.error);
    }
  }
  return logits;
}

std::vector<std::vector<int64_t>> Engine::expert_load() { return impl_->runner->expert_load(); }

int Engine::vocab_size() const { return impl_->vocab_size; }
int Engine::max_model_len() const { return impl_->plan.limits.max_model_len; }
std::string Engine::plan_json() const { return impl_->plan.json(); }

std::string plan_json(const std::filesystem::path& model, const EngineOptions& options) {
  Device device = find_device(options.device);
  EngineOptions planned = options;
  if (launched_by_mpi()) {
    planned.ep_size = options.ep_size.value_or(mpi_world_size());
    device.sharing_ranks = mpi_ranks_on_this_host();
  }
  return make_plan(open_checkpoint(model, Weights::kMayBeAbsent), device, planned).json();
}

}  // namespace sluice
