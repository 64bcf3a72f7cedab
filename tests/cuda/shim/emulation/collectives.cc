#include "emulation/collectives.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "backend/cuda/kernels/ptx.cuh"
#include "base/text.h"
#include "emulation/block.h"

namespace sluice::emulation {
namespace {

struct Barrier {
  std::vector<int> waiting;
  int votes_so_far = 0;
  int votes = 0;  // of the latest completed use
};

// Lanes that wait for the others of their mask.
struct Gathering {
  const WarpInstruction* instruction = nullptr;
  uint32_t mask = 0;
  uint32_t arrived = 0;
  LaneOperands operands = {};
};

struct Warp {
  uint32_t live = 0;
  std::vector<Gathering> gatherings;
};

struct Collectives {
  int live_threads = 0;
  Barrier barrier;
  std::array<Warp, kMaxThreads / kWarpSize> warps;
};

thread_local Collectives state;

void open(Barrier& barrier) {
  barrier.votes = std::exchange(barrier.votes_so_far, 0);
  for (const int thread : barrier.waiting) wake(thread);
  barrier.waiting.clear();
}

void pass(Barrier& barrier, int expected, const char* name) {
  if (std::ssize(barrier.waiting) + 1 == expected) return open(barrier);
  barrier.waiting.push_back(running_thread());
  suspend(name);
}

bool is_complete(const Gathering& gathering, const Warp& warp) {
  return gathering.arrived == (gathering.mask & warp.live);
}

void execute(Warp& warp, Gathering& gathering) {
  const WarpInstruction& instruction = *gathering.instruction;
  if (instruction.needs_every_lane && gathering.arrived != ~0U)
    fault(concat(instruction.name, " needs all 32 lanes"));
  instruction.execute(gathering.operands);
  const int first_thread = running_thread() - lane();
  for (uint32_t others = gathering.arrived & ~(1U << lane()); others != 0; others &= others - 1)
    wake(first_thread + std::countr_zero(others));
  warp.gatherings.erase(warp.gatherings.begin() + (&gathering - warp.gatherings.data()));
}

struct ShuffleOperands {
  uint64_t value;
  int source_lane;
  uint64_t result;
};

void execute_shuffle(const LaneOperands& lanes) {
  for (void* operands : lanes) {
    if (operands == nullptr) continue;
    auto& own = *static_cast<ShuffleOperands*>(operands);
    const auto* source = static_cast<const ShuffleOperands*>(lanes[own.source_lane]);
    own.result = source != nullptr ? source->value : ~uint64_t{0};
  }
}

template <Reduction kReduction>
void execute_reduction(const LaneOperands& lanes) {
  int64_t result = kReduction == Reduction::kAdd   ? 0
                   : kReduction == Reduction::kMin ? INT64_MAX
                                                   : INT64_MIN;
  for (const void* operand : lanes) {
    if (operand == nullptr) continue;
    const int64_t value = *static_cast<const int64_t*>(operand);
    if (kReduction == Reduction::kAdd) result += value;
    if (kReduction == Reduction::kMin) result = std::min(result, value);
    if (kReduction == Reduction::kMax) result = std::max(result, value);
  }
  for (void* operand : lanes) {
    if (operand != nullptr) *static_cast<int64_t*>(operand) = result;
  }
}

}  // namespace

int lane() { return running_thread() % kWarpSize; }

int sync_block(bool predicate) {
  Barrier& barrier = state.barrier;
  barrier.votes_so_far += predicate;
  pass(barrier, state.live_threads, "__syncthreads");
  return barrier.votes;
}

void execute_together(const WarpInstruction& instruction, uint32_t mask, void* operands) {
  const uint32_t own_bit = 1U << lane();
  if ((mask & own_bit) == 0) fault(concat("the mask of ", instruction.name, " omits its caller"));
  Warp& warp = state.warps[running_thread() / kWarpSize];
  auto gathering = std::ranges::find(warp.gatherings, mask, &Gathering::mask);
  if (gathering == warp.gatherings.end())
    gathering = warp.gatherings.insert(gathering, {&instruction, mask});
  if (gathering->instruction != &instruction) {
    fault(concat("a warp diverged: some lanes are at ", gathering->instruction->name,
                 " and some at ", instruction.name));
  }
  gathering->arrived |= own_bit;
  gathering->operands[lane()] = operands;
  if (is_complete(*gathering, warp)) return execute(warp, *gathering);
  suspend(instruction.name);
}

void sync_warp(uint32_t mask) {
  static constexpr WarpInstruction kSync = {"__syncwarp", false, [](const LaneOperands&) {}};
  execute_together(kSync, mask, nullptr);
}

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  static constexpr WarpInstruction kShuffle = {"a shuffle", false, execute_shuffle};
  ShuffleOperands operands = {value, source_lane, 0};
  execute_together(kShuffle, mask, &operands);
  return operands.result;
}

int64_t reduce(uint32_t mask, int64_t value, Reduction reduction) {
  static constexpr WarpInstruction kReductions[] = {
      {"a warp's sum or vote", false, execute_reduction<Reduction::kAdd>},
      {"a warp's minimum", false, execute_reduction<Reduction::kMin>},
      {"a warp's maximum", false, execute_reduction<Reduction::kMax>}};
  execute_together(kReductions[static_cast<int>(reduction)], mask, &value);
  return value;
}

void reset_collectives() {
  state.live_threads = block_threads();
  state.barrier.waiting.clear();
  state.barrier.votes_so_far = 0;
  for (int first = 0; first < block_threads(); first += kWarpSize) {
    Warp& warp = state.warps[first / kWarpSize];
    warp.live = ~0U >> std::max(0, first + kWarpSize - block_threads());
    warp.gatherings.clear();
  }
}

void excuse_returned_thread() {
  Barrier& barrier = state.barrier;
  if (--state.live_threads == std::ssize(barrier.waiting)) open(barrier);

  Warp& warp = state.warps[running_thread() / kWarpSize];
  warp.live &= ~(1U << lane());
  for (size_t i = warp.gatherings.size(); i-- > 0;) {
    if (is_complete(warp.gatherings[i], warp)) execute(warp, warp.gatherings[i]);
  }
}

}  // namespace sluice::emulation
