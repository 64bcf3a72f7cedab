#pragma once

// Every instruction that CUDA C++ has no function for. The kernels hold no other assembly, so a
// host version of this file and of wgmma.cuh is all that they need to run without a GPU.

#include <cuda_runtime.h>

#include <cstdint>

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define SLUICE_ON_HOPPER(...) __VA_ARGS__
#else
#define SLUICE_ON_HOPPER(...)
#endif

namespace sluice::cuda::ptx {

// Whether this code was compiled for sm_90a. Elsewhere the instructions marked Hopper do nothing.
__device__ constexpr bool on_hopper() { return false SLUICE_ON_HOPPER(|| true); }

// The block's dynamic shared memory, aligned to 1024 bytes.
__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hopper: a kernel may start before those ahead of it in the stream have ended. It waits for them
// here, and lets the next one start once each of its blocks has said so.
__device__ inline void await_prior_kernels() {
  SLUICE_ON_HOPPER(asm volatile("griddepcontrol.wait;" ::: "memory"));
}

__device__ inline void let_next_kernel_start() {
  SLUICE_ON_HOPPER(asm volatile("griddepcontrol.launch_dependents;" ::: "memory"));
}

// An mbarrier in shared memory. A phase ends after `arrivals` arrivals and all expected bytes.
__device__ inline void barrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

__device__ inline void barrier_arrive(uint64_t* barrier) {
  asm volatile(
      "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier))
      : "memory");
}

// Returns once the phase of this parity has ended. On a new barrier, parity 1 returns at once.
__device__ inline void barrier_wait(uint64_t* barrier, int parity) {
  for (uint32_t ended = 0; ended == 0;) {
    asm volatile(
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
        : "=r"(ended)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  }
}

// Starts to copy 16 aligned bytes from global to shared memory.
__device__ inline void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// One arrival, made when all of this thread's `copy_async`s so far have landed.
__device__ inline void barrier_arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Waits for all of this thread's `copy_async`s.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Hopper: one arrival, which also makes the phase wait for `bytes` more of `copy_bulk`.
__device__ inline void barrier_arrive_expecting([[maybe_unused]] uint64_t* barrier,
                                                [[maybe_unused]] int bytes) {
  SLUICE_ON_HOPPER(asm volatile(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
      : "memory"));
}

// Hopper: starts to copy a multiple of 16 aligned bytes, and counts them off on the barrier. Bytes
// that are `read_once` are the first to leave L2.
__device__ inline void copy_bulk([[maybe_unused]] void* shared, [[maybe_unused]] const void* global,
                                 [[maybe_unused]] int bytes, [[maybe_unused]] uint64_t* barrier,
                                 [[maybe_unused]] bool read_once = false) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
#endif
}

// Hopper: a hint to bring a multiple of 16 aligned bytes into L2.
__device__ inline void prefetch_bulk([[maybe_unused]] const void* global,
                                     [[maybe_unused]] int bytes) {
  SLUICE_ON_HOPPER(
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes)));
}

// Hopper: orders ordinary accesses to shared memory before those of wgmma and `copy_bulk`.
__device__ inline void fence_async_proxy() {
  SLUICE_ON_HOPPER(asm volatile("fence.proxy.async.shared::cta;" ::: "memory"));
}

// ldmatrix.x4: lane 8m + r gives the address of row r of 8 x 16-byte matrix m.
__device__ inline void load_matrices(uint32_t (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(shared_row))
               : "memory");
}

// The two 16-bit floats. BF16 is the default; F16 has three more bits and far less range.
enum class Half { kBf16, kF16 };

// Rounds to nearest even.
template <Half kHalf = Half::kBf16>
__device__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kHalf == Half::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ inline float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#define SLUICE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// mma.m16n8k16: sums[0..3] += a b.
template <Half kHalf = Half::kBf16>
__device__ void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kHalf == Half::kBf16) {
    SLUICE_MMA("bf16");
  } else {
    SLUICE_MMA("f16");
  }
}

// mma.m16n8k32 on signed bytes.
template <Half = Half::kBf16>
__device__ void mma(int32_t* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// 2^x, to about two units in the last place. Results too small to be normal are zero.
__device__ inline float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Flags between devices. Whoever sees the value also sees the writes that came before it.
__device__ inline void store_release(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ inline uint32_t load_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace sluice::cuda::ptx
