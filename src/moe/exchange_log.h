#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"

namespace sluice {

// What one rank has sent to the others, and when it did what.
struct ExchangeLog {
  struct Event {
    const char*
        name;  // "send rows", "receive rows", "compute", "send results", "receive results", "wait"
    Clock::time_point start;
    Clock::time_point end;
    int rows;
  };

  // Logs the time from its making to its end, while events are recorded.
  class Timer {
   public:
    Timer(ExchangeLog& log, const char* name, int rows = 0)
        : log_(log),
          event_{name, log.records_events ? Clock::now() : Clock::time_point(), {}, rows} {}
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() {
      if (!log_.records_events) return;
      event_.end = Clock::now();
      log_.events.push_back(event_);
    }

   private:
    ExchangeLog& log_;
    Event event_;
  };

  // Of the rows alone, without the few bytes that say whose they are.
  int64_t dispatched_rows = 0;
  int64_t dispatched_bytes = 0;
  int64_t returned_rows = 0;
  int64_t returned_bytes = 0;

  bool records_events = false;
  std::vector<Event> events;
};

}  // namespace sluice
