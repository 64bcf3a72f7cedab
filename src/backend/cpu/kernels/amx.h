#pragma once

// Intel's tile instructions. GCC's intrinsics take only literal register numbers and do not tell
// the compiler that they read memory, so they are spelled out here.

#include <algorithm>

#include "backend/cpu/kernels/simd.h"

namespace sluice::cpu::SLUICE_ISA::amx {

inline constexpr int kTileRows = kAmxTileRows;
inline constexpr int kTileSteps = 16;  // a K-step is four bytes of each input and of each output
inline constexpr int kStepBytes = 4;

// The eight registers: four of sums, then two of inputs and two of weights.
inline constexpr int kInputs = 4;
inline constexpr int kWeights = 6;

template <int kTile>
SLUICE_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// For what will not be read again before it has left L1.
template <int kTile>
SLUICE_INLINE void stream_tile(const void* from, size_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
SLUICE_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
SLUICE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

// Inputs are signed bytes or BF16.
enum class Weights { kUnsignedBytes, kSignedBytes, kBf16 };

template <Weights kKind, int kSums, int kLeft, int kRight>
SLUICE_INLINE void add_product() {
  if constexpr (kKind == Weights::kUnsignedBytes) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  } else if constexpr (kKind == Weights::kSignedBytes) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  }
}

// Holds this thread's tile registers, and gives them up at the end: the thread may be a caller's,
// whose other libraries have shapes of their own.
class Registers {
 public:
  Registers() = default;
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
  ~Registers() { asm volatile("tilerelease"); }

  // Fits them to `rows` rows and `k_steps` K-steps, so that no load passes the end of either. Rows
  // past kTileRows go to the second tile of inputs and the last two of sums.
  void shape(int rows, int k_steps) {
    if (rows == rows_ && k_steps == k_steps_) return;
    rows_ = rows;
    k_steps_ = k_steps;
    Config config;
    const int upper = std::min(rows, kTileRows);
    const int lower = rows > kTileRows ? rows - kTileRows : rows;
    for (int i = 0; i < 2; ++i) {
      config.set(i, upper, kVectorBytes);
      config.set(2 + i, lower, kVectorBytes);
      config.set(kInputs + i, i == 0 ? upper : lower, k_steps * kStepBytes);
      config.set(kWeights + i, k_steps, kVectorBytes);
    }
    asm volatile("ldtilecfg %0" ::"m"(config));
  }

 private:
  // The operand of `ldtilecfg`.
  struct alignas(64) Config {
    void set(int tile, int height, int bytes) {
      rows[tile] = static_cast<uint8_t>(height);
      row_bytes[tile] = static_cast<uint16_t>(bytes);
    }

    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  int rows_ = 0;
  int k_steps_ = 0;
};

}  // namespace sluice::cpu::SLUICE_ISA::amx
