#pragma once

// Vectors for the few hot loops outside the CPU kernels, whose results must be the same on every
// machine: they always have eight lanes.

// Compiles a function for AVX2 as well, and chooses when the program is loaded.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define SLUICE_ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define SLUICE_ALSO_FOR_AVX2
#endif

namespace sluice {

using EightFloats = float __attribute__((vector_size(32)));

}  // namespace sluice
