#include "emulation/block.h"

#include <link.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "backend/cuda/kernels/ptx.cuh"
#include "base/text.h"
#include "emulation/async_copies.h"
#include "emulation/collectives.h"
#include "emulation/device.h"
#include "emulation/fiber.h"
#include "emulation/memory.h"
#include "emulation/overlap.h"
#include "emulation/wgmma.h"

namespace sluice::emulation {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kSharedAlignment = 1024;
// A block that still polls a flag after this long is taken to be stuck.
constexpr uint64_t kPollingNanoseconds = 120'000'000'000;

struct Thread {
  GuardedMemory stack{kStackBytes, 16};
  Fiber fiber;
  uint3 index = {};
  const char* waits_at = nullptr;
};

// The host thread's thread-local storage for this program or library, which holds every __shared__
// variable.
Range static_shared_range() {
  thread_local char anchor = 0;
  const auto read_module = [](dl_phdr_info* module, size_t, void* result) {
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      const Range range = {reinterpret_cast<uintptr_t>(module->dlpi_tls_data), segment.p_memsz};
      if (segment.p_type == PT_TLS && range.holds(&anchor, 1)) *static_cast<Range*>(result) = range;
    }
    return 0;
  };
  Range range;
  dl_iterate_phdr(read_module, &range);
  return range;
}

struct Scheduler {
  Fiber host;
  std::vector<std::unique_ptr<Thread>> threads;
  std::vector<int> ready;   // the last runs next
  std::deque<int> polling;  // these run only when no other can
  int running = 0;
  int thread_count = 0;
  int live_threads = 0;
  uint64_t block_start = 0;

  const Grid* grid = nullptr;
  bool awaited_prior_kernels = false;
  bool is_early = false;  // see overlap.h
  std::vector<int> awaiting_prior_kernels;
  std::string fault_message;

  GuardedMemory shared_arena{kHopper.shared_bytes_per_block, kSharedAlignment};
  std::span<char> dynamic_shared;
  Range static_shared = static_shared_range();
  std::vector<Range> global;
};

// Set while a grid runs. A plain pointer is quicker to reach than a thread-local object.
thread_local Scheduler* scheduler = nullptr;

// The fibres' stacks are not unwound, so `message` must be left owning no memory.
[[noreturn]] void abandon_grid(std::string&& message) {
  scheduler->fault_message = std::string(std::move(message));
  scheduler->threads[scheduler->running]->fiber.leave_for(scheduler->host);
}

std::string describe_deadlock() {
  std::map<std::string, std::vector<int>> waiters;
  for (int i = 0; i < scheduler->thread_count; ++i) {
    if (const char* reason = scheduler->threads[i]->waits_at) waiters[reason].push_back(i);
  }
  std::string text = "deadlock";
  for (const auto& [reason, threads] : waiters) {
    text += concat("; ", threads.size(), " of threads ", threads.front(), " to ", threads.back(),
                   " wait at ", reason);
  }
  return text;
}

bool release_early_threads() {
  if (!std::exchange(scheduler->is_early, false)) return false;
  end_prior_kernels();
  scheduler->ready = std::exchange(scheduler->awaiting_prior_kernels, {});
  return true;
}

// Makes the next thread the running one. Copies land, and then prior kernels end, only when nothing
// else can happen.
Fiber& choose_next() {
  while (scheduler->ready.empty() && (land_awaited_copies() || release_early_threads())) continue;
  if (!scheduler->ready.empty()) {
    scheduler->running = scheduler->ready.back();
    scheduler->ready.pop_back();
  } else if (!scheduler->polling.empty()) {
    scheduler->running = scheduler->polling.front();
    scheduler->polling.pop_front();
  } else {
    abandon_grid(describe_deadlock());
  }
  Thread& next = *scheduler->threads[scheduler->running];
  next.waits_at = nullptr;
  threadIdx = next.index;
  return next.fiber;
}

void run_thread() {
  scheduler->grid->thread_body();
  require_wgmma_finished();
  excuse_returned_thread();
  Fiber& own = scheduler->threads[scheduler->running]->fiber;
  if (--scheduler->live_threads > 0) own.leave_for(choose_next());
  require_bulk_copies_landed();
  own.leave_for(scheduler->host);
}

// Blocks take turns to start from their first and from their last thread, so that a missing barrier
// shows whichever way the data flows.
void run_block(bool backwards) {
  const int count = scheduler->thread_count;
  scheduler->live_threads = count;
  scheduler->block_start = cuda::ptx::nanoseconds();
  scheduler->ready.clear();
  scheduler->polling.clear();
  for (int i = 0; i < count; ++i) {
    Thread& thread = *scheduler->threads[i];
    // Stacks that all ended on a page boundary would compete for the same cache sets.
    thread.fiber.start(thread.stack.data(), kStackBytes - i % 16 * 256, run_thread);
    scheduler->ready.push_back(backwards ? i : count - 1 - i);
  }
  std::ranges::fill(scheduler->dynamic_shared, static_cast<char>(kPoison));
  reset_collectives();
  reset_async_copies();
  reset_wgmma();
  scheduler->is_early = begin_block();
  scheduler->host.switch_to(choose_next());
  release_early_threads();
}

uint3 coordinates(uint64_t index, dim3 extent) {
  return {static_cast<unsigned>(index % extent.x),
          static_cast<unsigned>(index / extent.x % extent.y),
          static_cast<unsigned>(index / extent.x / extent.y)};
}

void prepare(const Grid& grid) {
  scheduler->grid = &grid;
  scheduler->awaited_prior_kernels = false;
  scheduler->fault_message.clear();
  note_kernel_start(grid.may_start_early);
  scheduler->global = allocated_ranges();
  const GuardedMemory& arena = scheduler->shared_arena;
  const size_t unused = (arena.size() - grid.shared_bytes) / kSharedAlignment * kSharedAlignment;
  scheduler->dynamic_shared = {arena.data() + unused, grid.shared_bytes};

  gridDim = grid.blocks;
  blockDim = grid.threads;
  scheduler->thread_count = static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
  for (int i = 0; i < scheduler->thread_count; ++i) {
    if (i == std::ssize(scheduler->threads))
      scheduler->threads.push_back(std::make_unique<Thread>());
    scheduler->threads[i]->index = coordinates(i, blockDim);
  }
}

void require_aligned(const char* instruction, const void* pointer, size_t bytes, size_t alignment) {
  if (((reinterpret_cast<uintptr_t>(pointer) | bytes) & (alignment - 1)) != 0)
    fault(concat(instruction, " is not aligned to ", alignment, " bytes"));
}

}  // namespace

cudaError_t run_grid(const Grid& grid) {
  thread_local Scheduler own_scheduler;
  scheduler = &own_scheduler;
  prepare(grid);
  const auto failure = [](const std::string& message) {
    return fail(cudaErrorLaunchFailure,
                concat("grid of ", gridDim.x, " x ", gridDim.y, " x ", gridDim.z, " blocks of ",
                       block_threads(), ": ", message));
  };
  for (uint64_t block = 0; block < uint64_t{gridDim.x} * gridDim.y * gridDim.z; ++block) {
    blockIdx = coordinates(block, gridDim);
    run_block(block % 2 == 1);
    if (!scheduler->fault_message.empty())
      return failure(concat("block ", block, ": ", scheduler->fault_message));
  }
  if (grid.may_start_early && !scheduler->awaited_prior_kernels)
    return failure("it may start early, but never waits for the kernels before it");
  return cudaSuccess;
}

int running_thread() { return scheduler->running; }

int block_threads() { return scheduler->thread_count; }

std::span<char> dynamic_shared_memory() { return scheduler->dynamic_shared; }

void suspend(const char* reason) {
  Thread& own = *scheduler->threads[scheduler->running];
  own.waits_at = reason;
  Fiber& next = choose_next();
  if (&next != &own.fiber) own.fiber.switch_to(next);
}

void wake(int thread) { scheduler->ready.push_back(thread); }

void fault(std::string message) {
  message.insert(0, concat("thread ", running_thread(), ": "));
  abandon_grid(std::move(message));
}

void require_hopper(const char* instruction) {
  if (!architecture().is_hopper()) fault(concat(instruction, " needs Hopper"));
}

void require_shared(const char* instruction, const void* pointer, size_t bytes, size_t alignment) {
  require_aligned(instruction, pointer, bytes, alignment);
  const Range dynamic = {reinterpret_cast<uintptr_t>(scheduler->dynamic_shared.data()),
                         scheduler->dynamic_shared.size()};
  if (!dynamic.holds(pointer, bytes) && !scheduler->static_shared.holds(pointer, bytes))
    fault(concat(instruction, " reaches outside shared memory"));
}

void require_global(const char* instruction, const void* pointer, size_t bytes, size_t alignment) {
  require_aligned(instruction, pointer, bytes, alignment);
  const auto after = std::ranges::upper_bound(
      scheduler->global, reinterpret_cast<uintptr_t>(pointer), {}, &Range::begin);
  if (after == scheduler->global.begin() || !std::prev(after)->holds(pointer, bytes))
    fault(concat(instruction, " reaches outside every allocation"));
}

}  // namespace sluice::emulation

void __trap() { sluice::emulation::fault("trap"); }  // NOLINT(bugprone-reserved-identifier)

namespace sluice::cuda::ptx {

using emulation::scheduler;

bool on_hopper() { return emulation::architecture().is_hopper(); }

char* dynamic_shared() { return scheduler->dynamic_shared.data(); }

uint32_t shared_address(const void* pointer) {
  emulation::require_shared("an address", pointer, 0, 1);
  if (scheduler->static_shared.holds(pointer, 0))
    emulation::fault("only dynamic shared memory has emulated addresses");
  return emulation::kDynamicSharedAddress + (static_cast<const char*>(pointer) - dynamic_shared());
}

void await_prior_kernels() {
  scheduler->awaited_prior_kernels = true;
  if (!scheduler->is_early) return;
  scheduler->awaiting_prior_kernels.push_back(scheduler->running);
  emulation::suspend("griddepcontrol.wait");
}

void store_release(uint32_t* flag, uint32_t value) {
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

uint32_t load_acquire(const uint32_t* flag) {
  if (nanoseconds() - scheduler->block_start > emulation::kPollingNanoseconds)
    emulation::fault("deadlock; nobody sets the flag that it polls");
  std::this_thread::yield();
  scheduler->polling.push_back(scheduler->running);
  emulation::suspend("a flag");
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace sluice::cuda::ptx
