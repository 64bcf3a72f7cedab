#pragma once

// Runs a grid on the calling host thread: one block at a time, its threads as fibres. A thread runs
// until it has to wait, and the one woken last runs next, so that warps drift as far apart as their
// barriers let them.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "cuda_runtime_api.h"

namespace sluice::emulation {

inline constexpr int kMaxThreads = 1024;

// The address in the shared state space at which dynamic shared memory begins.
inline constexpr uint32_t kDynamicSharedAddress = 1024;

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool may_start_early = false;
  std::function<void()> thread_body;
};

cudaError_t run_grid(const Grid& grid);

// The rest is for the running thread of a grid.
int running_thread();
int block_threads();
std::span<char> dynamic_shared_memory();

// Returns after another thread's `wake`. A deadlock report names the `reason`.
void suspend(const char* reason);
void wake(int thread);

// Ends the grid, and fails its launch with this message.
[[noreturn]] void fault(std::string message);

// Each faults, naming the instruction, unless what it requires is so.
void require_hopper(const char* instruction);
void require_shared(const char* instruction, const void* pointer, size_t bytes, size_t alignment);
void require_global(const char* instruction, const void* pointer, size_t bytes, size_t alignment);

}  // namespace sluice::emulation
