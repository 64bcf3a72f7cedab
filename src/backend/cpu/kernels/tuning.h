#pragma once

// How each instruction set reads a matrix. No setting here changes a result.

#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

struct Tuning {
  // A few rows take one pass over a panel, and prefetch this far ahead.
  size_t streaming_distance = 2 << 10;
  bool interleaves_panels = false;  // whether they read two panels in turn
  // More rows all pass over one chunk while the next is prefetched. Up to `memory_bound_tiles`
  // tiles take short chunks. Beyond that arithmetic is the limit, and gains from long loops.
  size_t short_chunk = 16 << 10;
  size_t long_chunk = 64 << 10;
  int memory_bound_tiles = 2;
  int chunk_blocks = 0;  // unless 0, the chunk of block formats for any number of tiles
  // Up to so many rows decode codes of 4 or 5 bits anew in every tile. More expand them once.
  int packed_block_rows = 2;
  // Whether every tile prefetches into L1, a little at each K-step, and not into L2 once a round.
  bool prefetches_into_l1 = false;
};

constexpr Tuning tuning_of_this_set() {
#if defined(SLUICE_PLAIN_AVX2)
  // Tuned on Zen 3, which reads two interleaved runs of memory faster than one.
  return {.interleaves_panels = true};
#else
  if (kLanes < 16) return {};
  Tuning wide = {.streaming_distance = 4 << 10, .short_chunk = 32 << 10, .long_chunk = 128 << 10};
  if (!kHasBf16Dot) {
    wide.memory_bound_tiles = 4;  // the Xeons that lack BF16 read slowly
  } else if (!kHasAmx) {
    // Tuned on Zen 5. Nearly all CPUs that have BF16 and no AMX are Zen 4 or 5.
    wide.streaming_distance = 8 << 10;
    wide.short_chunk = 16 << 10;  // two must fit in L1
    wide.memory_bound_tiles = 3;
    wide.chunk_blocks = 8;
    wide.packed_block_rows = 16;
    wide.prefetches_into_l1 = true;
  }
  return wide;
#endif
}

inline constexpr Tuning kTuning = tuning_of_this_set();

}  // namespace sluice::cpu::SLUICE_ISA
