#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/transport.h"

namespace sluice {

// Models a network between ranks that are threads of one process. Each rank's messages leave one
// after another at a fixed rate, at no cost in CPU, and cannot be seen before they have arrived.
class SlowLink {
 public:
  using Clock = std::chrono::steady_clock;

  struct Transfer {
    int from = 0;
    Channel channel = Channel::kControl;
    Clock::time_point start;
    Clock::time_point end;
  };

  explicit SlowLink(int ranks);

  // The result must not outlive the link.
  std::unique_ptr<Transport> attach(std::unique_ptr<Transport> transport);

  // Only while no rank is running. A rate of 0 delays nothing.
  void set_rate(double bytes_per_second) { bytes_per_second_ = bytes_per_second; }
  // The delayed messages since the last call.
  std::vector<Transfer> take_transfers();

 private:
  class End;

  std::deque<Clock::time_point>& arrivals(int from, int to, Channel channel);

  const int ranks_;
  double bytes_per_second_ = 0;
  std::mutex mutex_;
  std::vector<Clock::time_point> free_at_;  // by sender
  std::vector<std::deque<Clock::time_point>> arrivals_;
  std::vector<Transfer> transfers_;
};

}  // namespace sluice
