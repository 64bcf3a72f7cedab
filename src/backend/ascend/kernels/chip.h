#pragma once

// All that the kernels need beyond PTO's tile instructions. The tests have their own version of
// this file, for PTO's simulator.

#include <cstdint>
#include <pto/pto-inst.hpp>

#include "backend/ascend/kernels/launches.h"

namespace sluice::ascend::kernels {

AICORE inline int cube_cores() { return static_cast<int>(get_block_num()); }
AICORE inline int cube_index() { return static_cast<int>(get_block_idx()); }
AICORE inline int vector_index() { return 2 * cube_index() + static_cast<int>(get_subblockid()); }
AICORE inline uint64_t ticks() { return get_sys_cnt(); }

// A core's pipes run side by side. What `kTo` is given after `await_flag` starts once all that
// `kFrom` was given before `raise_flag` has ended.
template <pipe_t kFrom, pipe_t kTo>
AICORE inline void raise_flag(int id) {
  set_flag(kFrom, kTo, static_cast<event_t>(id));
}

template <pipe_t kFrom, pipe_t kTo>
AICORE inline void await_flag(int id) {
  wait_flag(kFrom, kTo, static_cast<event_t>(id));
}

// Even one pipe's instructions may overlap, unless this stands between them.
template <pipe_t kPipe>
AICORE inline void barrier() {
#ifdef PTO_NPU_ARCH_A5
  if constexpr (kPipe != PIPE_V)  // there it keeps its order
#endif
    pipe_barrier(kPipe);
}

// Says which tiles an instruction writes and reads, for the tests' checker.
template <pipe_t kPipe, typename Written, typename... Read>
AICORE inline void observe(Written& /*written*/, Read&... /*read*/) {}

// `bytes` from there will be touched.
template <typename T>
AICORE inline __gm__ T* global_pointer(Address address, uint64_t /*bytes*/) {
  return reinterpret_cast<__gm__ T*>(address);
}

// The scalar unit's cache does not see what others write, until this drops the lines.
AICORE inline void refresh(Address address, uint64_t bytes) {
  constexpr uint64_t kLineBytes = 64;
  for (Address line = address / kLineBytes * kLineBytes; line < address + bytes; line += kLineBytes)
    dcci(reinterpret_cast<__gm__ int32_t*>(line), SINGLE_CACHE_LINE);
  __asm__ __volatile__("" ::: "memory");
}

template <typename T>
AICORE inline T read_global(Address address) {
  return *reinterpret_cast<volatile __gm__ T*>(address);
}

// In a vector core's unified buffer.
template <typename T>
AICORE inline T read_local(uint32_t offset) {
  return *reinterpret_cast<volatile __ubuf__ T*>(static_cast<uint64_t>(offset));
}

template <typename T>
AICORE inline void write_local(uint32_t offset, T value) {
  *reinterpret_cast<volatile __ubuf__ T*>(static_cast<uint64_t>(offset)) = value;
}

// A counter on any rank. Whoever sees the change also sees the stores that had ended before it.
AICORE inline void notify(Address signal, int32_t value, pto::comm::NotifyOp op) {
  pto::comm::Signal target(reinterpret_cast<__gm__ int32_t*>(signal));
  pto::comm::TNOTIFY(target, value, op);
}

AICORE inline bool test_signal(Address signal, pto::comm::WaitCmp comparison, int32_t value) {
  pto::comm::Signal source(reinterpret_cast<__gm__ int32_t*>(signal));
  return pto::comm::TTEST(source, value, comparison);
}

}  // namespace sluice::ascend::kernels
