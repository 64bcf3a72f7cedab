#include "diagnostics/slow_link.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace sluice {

class SlowLink::End : public Transport {
 public:
  End(SlowLink& link, std::unique_ptr<Transport> inner) : link_(link), inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  std::byte* reserve(int peer, Channel channel) override { return inner_->reserve(peer, channel); }
  void fail(std::string_view reason) noexcept override { inner_->fail(reason); }

  void send(int peer, Channel channel, size_t bytes) override {
    if (is_slow()) {
      const std::chrono::duration<double> takes(static_cast<double>(bytes) /
                                                link_.bytes_per_second_);
      const std::lock_guard lock(link_.mutex_);
      const auto start = std::max(Clock::now(), link_.free_at_[rank()]);
      const auto end = start + std::chrono::duration_cast<Clock::duration>(takes);
      link_.free_at_[rank()] = end;
      link_.arrivals(rank(), peer, channel).push_back(end);
      link_.transfers_.push_back({rank(), channel, start, end});
    }
    inner_->send(peer, channel, bytes);
  }

  std::span<const std::byte> peek(int peer, Channel channel) override {
    const std::span<const std::byte> message = inner_->peek(peer, channel);
    if (message.empty() || !is_slow()) return message;
    const std::lock_guard lock(link_.mutex_);
    if (link_.arrivals(peer, rank(), channel).front() <= Clock::now()) return message;
    hid_a_message_ = true;
    return {};
  }

  void release(int peer, Channel channel) override {
    inner_->release(peer, channel);
    if (!is_slow()) return;
    const std::lock_guard lock(link_.mutex_);
    link_.arrivals(peer, rank(), channel).pop_front();
  }

  // Nothing wakes the inner wait when a message's time comes, so this polls while one is hidden.
  void wait_until(FunctionRef<bool()> done) override {
    while (true) {
      bool finished = false;
      inner_->wait_until([&] {
        hid_a_message_ = false;
        finished = done();
        return finished || hid_a_message_;
      });
      if (finished) return;
      std::this_thread::yield();
    }
  }

 private:
  bool is_slow() const { return link_.bytes_per_second_ > 0; }

  SlowLink& link_;
  std::unique_ptr<Transport> inner_;
  bool hid_a_message_ = false;
};

SlowLink::SlowLink(int ranks)
    : ranks_(ranks), free_at_(ranks), arrivals_(static_cast<size_t>(ranks) * ranks * kChannels) {}

std::unique_ptr<Transport> SlowLink::attach(std::unique_ptr<Transport> transport) {
  return std::make_unique<End>(*this, std::move(transport));
}

std::vector<SlowLink::Transfer> SlowLink::take_transfers() { return std::exchange(transfers_, {}); }

std::deque<SlowLink::Clock::time_point>& SlowLink::arrivals(int from, int to, Channel channel) {
  return arrivals_[(from * ranks_ + to) * kChannels + static_cast<int>(channel)];
}

}  // namespace sluice
