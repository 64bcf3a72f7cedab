#include "emulation/overlap.h"

#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <vector>

#include "emulation/block.h"
#include "emulation/memory.h"

namespace sluice::emulation {
namespace {

enum class Writer { kNone, kPriorKernel, kThisKernel };

struct WatchedMemory {
  Range range;
  Writer writer = Writer::kNone;

  void allow(int access) const {
    const uintptr_t first_page = range.begin / kPageBytes * kPageBytes;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    mprotect(reinterpret_cast<void*>(first_page), range.begin + range.bytes - first_page, access);
  }
};

struct Watch {
  struct sigaction outer_handler = {};
  std::mutex mutex;  // weights are copied by several threads
  std::vector<WatchedMemory> allocations;
  bool kernel_starts_early = false;
  bool is_early = false;
};

std::optional<Watch> watch;

// It runs on the fibre of the emulated thread that made the access.
void on_protection_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  Watch& state = watch.value();
  const auto found = std::ranges::find_if(state.allocations, [&](const WatchedMemory& memory) {
    return memory.range.holds(info->si_addr, 1);
  });
  if (found == state.allocations.end()) {
    sigaction(SIGSEGV, &state.outer_handler, nullptr);
    return;
  }
  if (state.is_early) {
    fault(found->writer == Writer::kPriorKernel
              ? "it touches what an earlier kernel writes, before it waits for that kernel"
              : "it writes before it waits for the earlier kernels");
  }
  found->writer = Writer::kThisKernel;
  found->allow(PROT_READ | PROT_WRITE);
}

}  // namespace

OverlapCheck::OverlapCheck() {
  struct sigaction handler = {};
  handler.sa_sigaction = on_protection_fault;
  handler.sa_flags = SA_SIGINFO | SA_NODEFER;  // `fault` does not return
  sigaction(SIGSEGV, &handler, &watch.emplace().outer_handler);
}

OverlapCheck::~OverlapCheck() {
  note_stream_drained();
  if (watch) sigaction(SIGSEGV, &watch->outer_handler, nullptr);
  watch.reset();
}

void note_stream_drained() {
  if (!watch) return;
  const std::lock_guard lock(watch->mutex);
  for (const WatchedMemory& memory : watch->allocations) memory.allow(PROT_READ | PROT_WRITE);
  watch->allocations.clear();
}

void note_kernel_start(bool may_start_early) {
  if (!watch) return;
  if (!may_start_early) note_stream_drained();
  watch->kernel_starts_early = may_start_early;
  for (WatchedMemory& memory : watch->allocations) {
    if (memory.writer == Writer::kThisKernel) memory.writer = Writer::kPriorKernel;
  }
  if (!watch->allocations.empty()) return;
  for (const Range& range : allocated_ranges(Space::kDevice))
    watch->allocations.emplace_back(WatchedMemory{range}).allow(PROT_READ);
}

bool begin_block() {
  if (!watch || !watch->kernel_starts_early) return false;
  for (const WatchedMemory& memory : watch->allocations) {
    if (memory.writer != Writer::kNone)
      memory.allow(memory.writer == Writer::kPriorKernel ? PROT_NONE : PROT_READ);
  }
  return watch->is_early = true;
}

void end_prior_kernels() {
  if (!watch) return;
  watch->is_early = false;
  for (const WatchedMemory& memory : watch->allocations) {
    if (memory.writer != Writer::kNone) memory.allow(PROT_READ | PROT_WRITE);
  }
}

}  // namespace sluice::emulation
