#pragma once

// What the threads of a block or of a warp do together. Threads that have returned take no part.

#include <array>
#include <cstdint>

namespace sluice::emulation {

inline constexpr int kWarpSize = 32;

int lane();

// Returns how many threads passed true.
int sync_block(bool predicate);

void sync_warp(uint32_t mask);
// The value of a lane that takes no part is poison.
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);

enum class Reduction { kAdd, kMin, kMax };
int64_t reduce(uint32_t mask, int64_t value, Reduction reduction);

// Each lane's operands, or null for a lane that takes no part.
using LaneOperands = std::array<void*, kWarpSize>;

struct WarpInstruction {
  const char* name;
  bool needs_every_lane;
  void (*execute)(const LaneOperands& lanes);
};

// Waits for the lanes in `mask`. The last to come executes the instruction for them all.
void execute_together(const WarpInstruction& instruction, uint32_t mask, void* operands);

// For the scheduler.
void reset_collectives();
void excuse_returned_thread();

}  // namespace sluice::emulation
