#include "emulation/async_copies.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "backend/cuda/kernels/ptx.cuh"
#include "base/text.h"
#include "emulation/block.h"
#include "emulation/device.h"

namespace sluice::emulation {
namespace {

constexpr size_t kCopyUnit = 16;
constexpr int kMaxCount = (1 << 20) - 1;  // of arrivals and of bytes
// Kept in an mbarrier's own eight bytes, to notice whatever else writes there.
constexpr uint64_t kBarrierMark = 0xFFBA'FFBA'FFBA'FFBA;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;

  void land() const { std::memcpy(to, from, bytes); }
};

// For each 16 bytes of dynamic shared memory, how many proxy fences the block had made when
// cp.async last wrote them.
constexpr int kNever = -1;
thread_local std::vector<int> fences_at_landing;
thread_local int proxy_fences = 0;

// The cp.async copies of one thread.
struct ThreadCopies {
  std::vector<Copy> issued;
  size_t landed = 0;

  void land_first(size_t count) {
    for (; landed < count; ++landed) {
      issued[landed].land();
      const size_t offset = static_cast<char*>(issued[landed].to) - dynamic_shared_memory().data();
      if (offset < dynamic_shared_memory().size())
        fences_at_landing[offset / kCopyUnit] = proxy_fences;
    }
  }
};

// An arrival that follows the first `copies` copies of a thread.
struct LateArrival {
  int thread;
  size_t copies;
};

struct Mbarrier {
  int arrivals_per_phase = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  int parity = 0;  // of the phase in progress
  std::vector<int> waiting;
  std::vector<Copy> bulk_copies;
  std::vector<LateArrival> late_arrivals;
};

thread_local std::vector<ThreadCopies> thread_copies;
thread_local std::map<const uint64_t*, Mbarrier> mbarriers;

Mbarrier& mbarrier_at(const uint64_t* address) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fault("an mbarrier is used before it is initialised");
  if (*address != kBarrierMark) fault("an mbarrier has been overwritten");
  return found->second;
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.parity ^= 1;
  barrier.missing_arrivals = barrier.arrivals_per_phase;
  for (const int thread : barrier.waiting) wake(thread);
  barrier.waiting.clear();
}

void arrive(Mbarrier& barrier) {
  if (--barrier.missing_arrivals < 0)
    fault("an mbarrier gets more arrivals than its phase expects");
  end_phase_if_complete(barrier);
}

void land_copies_of(Mbarrier& barrier) {
  for (const LateArrival& arrival : barrier.late_arrivals) {
    thread_copies[arrival.thread].land_first(arrival.copies);
    arrive(barrier);
  }
  barrier.late_arrivals.clear();
  for (const Copy& copy : barrier.bulk_copies) {
    copy.land();
    barrier.missing_bytes -= static_cast<int>(copy.bytes);
    end_phase_if_complete(barrier);
  }
  barrier.bulk_copies.clear();
}

Copy start_copy(const char* instruction, void* shared, const void* global, size_t bytes) {
  require_shared(instruction, shared, bytes, kCopyUnit);
  require_global(instruction, global, bytes, kCopyUnit);
  // The source may be read at once, which matters in a kernel that has started early.
  [[maybe_unused]] const char first_byte = *static_cast<const volatile char*>(global);
  std::memset(shared, kPoison, bytes);
  return {shared, global, bytes};
}

}  // namespace

void reset_async_copies() {
  mbarriers.clear();
  proxy_fences = 0;
  fences_at_landing.assign(dynamic_shared_memory().size() / kCopyUnit + 1, kNever);
  thread_copies.resize(block_threads());
  for (ThreadCopies& copies : thread_copies) {
    copies.issued.clear();
    copies.landed = 0;
  }
}

bool land_awaited_copies() {
  for (auto& [address, barrier] : mbarriers) {
    if (barrier.waiting.empty() || (barrier.bulk_copies.empty() && barrier.late_arrivals.empty()))
      continue;
    land_copies_of(barrier);
    return true;
  }
  return false;
}

void require_proxy_fence(size_t offset) {
  if (fences_at_landing[offset / kCopyUnit] == proxy_fences)
    fault("wgmma reads what cp.async wrote, with no proxy fence between them");
}

void require_bulk_copies_landed() {
  for (const auto& [address, barrier] : mbarriers) {
    if (!barrier.bulk_copies.empty()) fault("the block ends while a bulk copy is in flight");
  }
}

}  // namespace sluice::emulation

namespace sluice::cuda::ptx {

void barrier_init(uint64_t* barrier, int arrivals) {
  emulation::require_shared("mbarrier.init", barrier, sizeof(*barrier), sizeof(*barrier));
  if (arrivals < 1 || arrivals > emulation::kMaxCount)
    emulation::fault(concat("an mbarrier cannot count ", arrivals, " arrivals"));
  *barrier = emulation::kBarrierMark;
  emulation::Mbarrier& state = emulation::mbarriers[barrier] = {};
  state.arrivals_per_phase = state.missing_arrivals = arrivals;
}

void barrier_arrive(uint64_t* barrier) { emulation::arrive(emulation::mbarrier_at(barrier)); }

void barrier_arrive_after_copies(uint64_t* barrier) {
  const int thread = emulation::running_thread();
  emulation::mbarrier_at(barrier).late_arrivals.push_back(
      {thread, emulation::thread_copies[thread].issued.size()});
}

void barrier_arrive_expecting(uint64_t* barrier, int bytes) {
  emulation::require_hopper("mbarrier.arrive.expect_tx");
  emulation::Mbarrier& state = emulation::mbarrier_at(barrier);
  state.missing_bytes += bytes;
  if (bytes < 0 || state.missing_bytes > emulation::kMaxCount)
    emulation::fault(concat("an mbarrier cannot expect ", bytes, " more bytes"));
  emulation::arrive(state);
}

void barrier_wait(uint64_t* barrier, int parity) {
  if (parity != 0 && parity != 1) emulation::fault(concat(parity, " is not a parity"));
  emulation::Mbarrier& state = emulation::mbarrier_at(barrier);
  while (state.parity == parity) {
    state.waiting.push_back(emulation::running_thread());
    emulation::suspend("an mbarrier");
  }
}

void copy_async(void* shared, const void* global) {
  emulation::thread_copies[emulation::running_thread()].issued.push_back(
      emulation::start_copy("cp.async", shared, global, emulation::kCopyUnit));
}

void wait_for_copies() {
  emulation::ThreadCopies& copies = emulation::thread_copies[emulation::running_thread()];
  copies.land_first(copies.issued.size());
}

void copy_bulk(void* shared, const void* global, int bytes, uint64_t* barrier, bool /*read_once*/) {
  emulation::require_hopper("cp.async.bulk");
  emulation::Mbarrier& state = emulation::mbarrier_at(barrier);
  state.bulk_copies.push_back(emulation::start_copy("cp.async.bulk", shared, global, bytes));
}

void fence_async_proxy() { ++emulation::proxy_fences; }

void prefetch_bulk(const void* global, int bytes) {
  if (on_hopper())
    emulation::require_global("cp.async.bulk.prefetch", global, bytes, emulation::kCopyUnit);
}

}  // namespace sluice::cuda::ptx
