// Vector clocks, with an entry for each pipe of each core.
#include "simulator/trace.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "core/status.h"

namespace stand_in {
namespace {

constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE1", "MTE2", "MTE3", "M", "ALL", "FIX"};

using Clock = std::vector<uint32_t>;

void join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

// The `count`th instruction of a pipe, which is numbered through all cores.
struct Instruction {
  int pipe = 0;
  uint32_t count = 0;
};

class RaceFinder {
 public:
  explicit RaceFinder(int cores)
      : issued_(size_t{kPipes} * cores), ended_(issued_.size(), Clock(issued_.size())) {}

  void take(const Event& event) {
    const int first = event.core * kPipes;
    const int pipe = first + event.pipe;
    switch (event.kind) {
      case Event::kInstruction:
        if (event.pipe == kScalar) ended_[pipe][pipe] = issued_[pipe];
        ++issued_[pipe];
        return;
      case Event::kReads:
      case Event::kWrites:
        for (uintptr_t row = 0; row < event.rows; ++row)
          touch(event, pipe, event.address + row * event.stride);
        return;
      case Event::kRaise:
        return raise(event, pipe);
      case Event::kAwait:
        return await(event, first + event.other);
      case Event::kBarrier:
        if (event.pipe != kAllPipes) return join(ended_[pipe], drained(pipe));
        for (int each = first; each < first + kPipes; ++each) hold_core(first, drained(each));
        return;
      case Event::kNotify:
        return join(signals_[event.address], drained(pipe));
      case Event::kSeeSignal:
        return hold_core(first, signals_[event.address]);
    }
  }

  void finish() const {
    for (const auto& [key, flag] : flags_) {
      if (flag.raised) fail(kKernelFault, "a flag of core %d is left raised", std::get<0>(key));
    }
  }

 private:
  struct Flag {
    std::optional<Clock> raised;
    Instruction last_await;
  };

  // What was done to the bytes from its key in `history_` to the next key.
  struct Span {
    Instruction write;
    std::vector<Instruction> reads;  // since then, the last of each pipe
  };

  Clock drained(int pipe) const {
    Clock clock = ended_[pipe];
    clock[pipe] = issued_[pipe];
    return clock;
  }

  // The scalar unit issues every instruction, so what it waits for, all pipes wait for.
  void hold_core(int first, const Clock& clock) {
    for (int pipe = first; pipe < first + kPipes; ++pipe) join(ended_[pipe], clock);
  }

  Flag& flag_of(const Event& event) {
    return flags_[{event.core, event.pipe, event.other, event.id}];
  }

  // A flag is one bit.
  void raise(const Event& event, int pipe) {
    Flag& flag = flag_of(event);
    if (flag.raised || ended_[pipe][flag.last_await.pipe] < flag.last_await.count)
      fail(kKernelFault, "%s may be raised twice", synchronisation_name(event).c_str());
    flag.raised = drained(pipe);
  }

  void await(const Event& event, int pipe) {
    Flag& flag = flag_of(event);
    if (!flag.raised) fail(kKernelFault, "%s is never raised", synchronisation_name(event).c_str());
    if (event.other == kScalar) {
      hold_core(pipe, *flag.raised);
    } else {
      join(ended_[pipe], *flag.raised);
      flag.last_await = {pipe, ++issued_[pipe]};
    }
    flag.raised.reset();
  }

  auto split_at(uintptr_t address) {
    return history_.try_emplace(address, std::prev(history_.upper_bound(address))->second).first;
  }

  void touch(const Event& event, int pipe, uintptr_t address) {
    const bool writes = event.kind == Event::kWrites;
    const auto require_after = [&](const Instruction& earlier, const char* access) {
      const bool is_itself = earlier.pipe == pipe && earlier.count == issued_[pipe];
      if (is_itself || ended_[pipe][earlier.pipe] >= earlier.count) return;
      fail(kKernelFault, "nothing orders a %s by %s of core %d after a %s by %s of core %d",
           writes ? "write" : "read", kPipeNames[event.pipe], event.core, access,
           kPipeNames[earlier.pipe % kPipes], earlier.pipe / kPipes);
    };
    const auto begin = split_at(address);
    const auto end = split_at(address + event.bytes);
    for (auto entry = begin; entry != end; ++entry) {
      Span& span = entry->second;
      require_after(span.write, "write");
      if (writes) {
        for (const Instruction& read : span.reads) require_after(read, "read");
      } else {
        std::erase_if(span.reads, [&](const Instruction& read) { return read.pipe == pipe; });
        span.reads.push_back({pipe, issued_[pipe]});
      }
    }
    if (!writes || begin == end) return;
    begin->second = {{pipe, issued_[pipe]}, {}};
    history_.erase(std::next(begin), end);
  }

  Clock issued_;
  std::vector<Clock> ended_;  // by pipe: what has ended before its next instruction starts
  std::map<std::tuple<int, int, int, int>, Flag> flags_;
  std::map<uintptr_t, Clock> signals_;
  std::map<uintptr_t, Span> history_ = {{0, {}}};
};

}  // namespace

std::string find_race(const Trace& trace, int cores) try {
  RaceFinder finder(cores);
  for (const Event& event : trace) finder.take(event);
  finder.finish();
  return "";
} catch (const Failure& failure) {
  return failure.message;
}

std::string synchronisation_name(const Event& event) {
  const char* core = event.core % kCoresPerBlock == 0 ? "cube" : "vector";
  if (event.kind == Event::kBarrier) return text("%s.barrier.%s", core, kPipeNames[event.pipe]);
  if (event.kind != Event::kRaise && event.kind != Event::kAwait) return "";
  return text("%s.%s>%s.%d", core, kPipeNames[event.pipe], kPipeNames[event.other], event.id);
}

}  // namespace stand_in
