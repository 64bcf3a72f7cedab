#pragma once

// Hopper's warpgroup matrix instructions. Four warps add a [64, 32 bytes] times an [N, 32 bytes]
// matrix into N / 2 sums a thread. Float sums take halves, and integer sums take signed bytes.

#include "backend/cuda/kernels/ptx.cuh"

namespace sluice::cuda::ptx {

// Comes before the first wgmma, and after other instructions have touched its registers.
__device__ inline void wgmma_fence() {
  SLUICE_ON_HOPPER(asm volatile("wgmma.fence.sync.aligned;" ::: "memory"));
}

__device__ inline void wgmma_commit() {
  SLUICE_ON_HOPPER(asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"));
}

// Waits until all but the last `kPending` committed groups are done.
template <int kPending>
__device__ void wgmma_wait() {
  SLUICE_ON_HOPPER(asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"));
}

// A whole warpgroup lowers or raises its registers a thread, within what its block started with.
template <int kRegisters>
__device__ void keep_only_registers() {
  SLUICE_ON_HOPPER(asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

template <int kRegisters>
__device__ void claim_registers() {
  SLUICE_ON_HOPPER(asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

// Stops the compiler from moving a use of this register across the calls above.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SLUICE_SUMS_8(kind, i)                                                  \
  kind(sums[i]), kind(sums[(i) + 1]), kind(sums[(i) + 2]), kind(sums[(i) + 3]), \
      kind(sums[(i) + 4]), kind(sums[(i) + 5]), kind(sums[(i) + 6]), kind(sums[(i) + 7])
#define SLUICE_SUMS_16(kind, i) SLUICE_SUMS_8(kind, i), SLUICE_SUMS_8(kind, (i) + 8)
#define SLUICE_SUMS_32(kind, i) SLUICE_SUMS_16(kind, i), SLUICE_SUMS_16(kind, (i) + 16)
#define SLUICE_SUMS_64(kind, i) SLUICE_SUMS_32(kind, i), SLUICE_SUMS_32(kind, (i) + 32)

#define SLUICE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLUICE_NAMES_16 SLUICE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SLUICE_NAMES_32 \
  SLUICE_NAMES_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLUICE_NAMES_64                                                              \
  SLUICE_NAMES_32                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// clang-format off
#define SLUICE_WGMMA(shape_and_types, count, kind, operands, ...)                 \
  SLUICE_ON_HOPPER(asm volatile(                                                  \
      "wgmma.mma_async.sync.aligned." shape_and_types                             \
      " {" SLUICE_NAMES_##count "}, " operands ";"                                \
      : SLUICE_SUMS_##count(kind, 0) : __VA_ARGS__))

#define SLUICE_FLOAT_WGMMA(n, count, operands, ...)                               \
  if constexpr (kHalf == Half::kBf16) {                                           \
    SLUICE_WGMMA("m64n" #n "k16.f32.bf16.bf16", count, "+f", operands, __VA_ARGS__); \
  } else {                                                                        \
    SLUICE_WGMMA("m64n" #n "k16.f32.f16.f16", count, "+f", operands, __VA_ARGS__); \
  }

// `a` and `b` are descriptors of matrices in shared memory, both with K along their rows.
#define SLUICE_DEFINE_WGMMA(n, count, descriptors)                                \
  template <Half kHalf = Half::kBf16>                                             \
  __device__ void wgmma(float (&sums)[count], uint64_t a, uint64_t b) {           \
    SLUICE_FLOAT_WGMMA(n, count, descriptors ", 1, 1, 1, 0, 0", "l"(a), "l"(b))   \
  }                                                                               \
  template <Half = Half::kBf16>                                                   \
  __device__ void wgmma(int32_t (&sums)[count], uint64_t a, uint64_t b) {         \
    SLUICE_WGMMA("m64n" #n "k32.s32.s8.s8", count, "+r", descriptors ", 1", "l"(a), "l"(b)); \
  }
// clang-format on

SLUICE_DEFINE_WGMMA(16, 8, "%8, %9")
SLUICE_DEFINE_WGMMA(32, 16, "%16, %17")
SLUICE_DEFINE_WGMMA(64, 32, "%32, %33")
SLUICE_DEFINE_WGMMA(128, 64, "%64, %65")

// The same with `a` in registers: each warp holds its 16 rows as for `mma`.
template <Half kHalf = Half::kBf16>
__device__ void wgmma(float (&sums)[32], const uint32_t (&a)[4], uint64_t b) {
  SLUICE_FLOAT_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", "r"(a[0]), "r"(a[1]),
                     "r"(a[2]), "r"(a[3]), "l"(b))
}

}  // namespace sluice::cuda::ptx
