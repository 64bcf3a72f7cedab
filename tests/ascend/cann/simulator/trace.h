#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the cores of one launch did, and whether it is ordered as a chip needs. PTO's simulator runs
// each instruction to its end, but a chip runs a core's pipes side by side.
namespace stand_in {

enum Pipe : uint8_t { kScalar, kVector, kMte1, kMte2, kMte3, kCube, kAllPipes, kFix, kPipes };

struct Event {
  enum Kind : uint8_t {
    kInstruction,  // its reads and its write follow
    kReads,
    kWrites,
    kRaise,  // from `pipe` to `other`
    kAwait,
    kBarrier,
    kNotify,  // of the signal at `address`
    kSeeSignal,
  };

  Kind kind;
  uint8_t core;
  uint8_t pipe;
  uint8_t other = 0;
  uint8_t id = 0;
  uint32_t rows = 1;
  uint32_t bytes = 0;  // of a row
  uint32_t stride = 0;
  uintptr_t address = 0;
};

// Each core's events are in its program's order, and a signal is seen after it is notified.
using Trace = std::vector<Event>;

// The first access or flag that a chip could take out of order, or nothing.
std::string find_race(const Trace& trace, int cores);

// Of the flag or the barrier, on its kind of core. Empty for other events.
std::string synchronisation_name(const Event& event);

// Each block is a cube core and two vector cores.
constexpr int kCoresPerBlock = 3;

}  // namespace stand_in
