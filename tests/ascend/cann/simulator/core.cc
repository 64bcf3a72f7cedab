#include "simulator/core.h"

#include <algorithm>
#include <atomic>
#include <latch>
#include <optional>
#include <set>
#include <thread>

#include "core/machine.h"
#include "core/stream.h"

namespace stand_in::core {
namespace {

struct Launch {
  int blocks = 0;
  uint64_t nanoseconds_per_tick = chip() == Chip::kA5 ? 1 : 20;
  std::atomic<int64_t> work[kKindsOfWork] = {};
  std::mutex mutex = {};  // guards those below
  Trace trace = {};
  std::optional<Failure> failure = {};
};

struct Core {
  Launch* launch = nullptr;
  int index = 0;
  Trace events = {};  // not yet in the launch's trace
  std::vector<std::pair<Address, Address>> refreshed = {};
};

thread_local Core self;

std::unique_lock<std::mutex> publish_events() {
  std::unique_lock lock(self.launch->mutex);
  self.launch->trace.insert(self.launch->trace.end(), self.events.begin(), self.events.end());
  self.events.clear();
  return lock;
}

int32_t* signal_at(Address signal) { return reinterpret_cast<int32_t*>(device_bytes(signal, 4)); }

Event signal_event(Event::Kind kind, Address signal) {
  return {
      .kind = kind, .core = static_cast<uint8_t>(self.index), .pipe = kScalar, .address = signal};
}

// Logs whether the launch would also have passed without each flag or kind of barrier.
void try_without_each_flag(const char* kernel, const Trace& trace, int cores) {
  std::vector<std::string> names(trace.size());
  std::ranges::transform(trace, names.begin(), synchronisation_name);
  for (const std::string& name : std::set(names.begin(), names.end())) {
    if (name.empty()) continue;
    Trace without;
    for (size_t i = 0; i < trace.size(); ++i) {
      if (names[i] != name) without.push_back(trace[i]);
    }
    log_event(text("needed.%s.%s", kernel, name.c_str()), !find_race(without, cores).empty());
  }
}

void run_cores(const char* name, int blocks, const std::function<void()>& body) {
  const int cores = kCoresPerBlock * blocks;
  Launch launch = {.blocks = blocks};
  std::latch finished(cores);  // until then no core's buffers are freed for another to take
  std::vector<std::jthread> threads(cores);
  for (int index = 0; index < cores; ++index) {
    threads[index] = std::jthread([&, index, device = current_device()] {
      thread_device() = device;
      self = {&launch, index};
      try {
        body();
        publish_events();
      } catch (const Failure& failure) {
        const std::lock_guard lock(launch.mutex);
        launch.failure = failure;
      }
      finished.arrive_and_wait();
    });
  }
  threads.clear();
  if (launch.failure) throw Failure(*launch.failure);
  if (const std::string race = find_race(launch.trace, cores); !race.empty())
    throw Failure{kKernelFault, race};
  if (setting("CANN_STAND_IN_DROP_FLAGS", 0) != 0) try_without_each_flag(name, launch.trace, cores);
  log_event(text("loaded_bytes.%s", name), launch.work[kLoadedBytes]);
  log_event(text("stored_bytes.%s", name), launch.work[kStoredBytes]);
  log_event(text("products.%s", name), launch.work[kProducts]);
}

}  // namespace

int blocks() { return self.launch->blocks; }
int index() { return self.index; }

uint64_t ticks() {
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  return now.count() / self.launch->nanoseconds_per_tick;
}

void record(Event event) {
  event.core = self.index;
  self.events.push_back(event);
}

void count(Work work, int64_t amount) { self.launch->work[work] += amount; }

// A value may be as old as the last refresh, so that is what counts as the read.
void refresh(Address address, uint64_t bytes) {
  self.refreshed.emplace_back(address, address + bytes);
  record({.kind = Event::kInstruction, .core = 0, .pipe = kScalar});
  record({.kind = Event::kReads,
          .core = 0,
          .pipe = kScalar,
          .bytes = static_cast<uint32_t>(bytes),
          .address = address_of(device_bytes(address, bytes))});
}

const char* cached(Address address, uint64_t bytes) {
  const bool is_refreshed = std::any_of(
      self.refreshed.rbegin(), self.refreshed.rend(),
      [&](const auto& range) { return range.first <= address && address + bytes <= range.second; });
  STAND_IN_EXPECT(kKernelFault, "the scalar unit may read only what", is_refreshed);
  return device_bytes(address, bytes);
}

void notify(Address signal, const std::function<void(int32_t*)>& instruction) {
  const auto lock = publish_events();
  instruction(signal_at(signal));
  self.launch->trace.push_back(signal_event(Event::kNotify, signal));
}

bool test_signal(Address signal, const std::function<bool(int32_t*)>& instruction) {
  auto lock = publish_events();
  if (self.launch->failure) throw Failure(*self.launch->failure);
  if (instruction(signal_at(signal))) {
    self.launch->trace.push_back(signal_event(Event::kSeeSignal, signal));
    return true;
  }
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  return false;
}

void launch(const char* name, uint32_t blocks, void* stream, bool involves_peers,
            const std::function<void()>& body) {
  const auto run = [=] {
    // Cores wait for each other, so all must run at once.
    STAND_IN_EXPECT(kKernelFault, "the kernel relies on", blocks > 0 && blocks <= cube_cores());
    run_cores(name, static_cast<int>(blocks), body);
  };
  entry(name, kKernelFault, [&] { Stream::current(stream)->enqueue({name, run, involves_peers}); });
}

}  // namespace stand_in::core
