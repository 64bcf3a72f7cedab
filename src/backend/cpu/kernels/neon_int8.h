#pragma once

// INT8 tiles for Arm, a round of four K-steps at a time: one load then serves a row for all four.

#include "backend/cpu/kernels/simd.h"

namespace sluice::cpu::SLUICE_ISA {

struct NeonRounds {
  static constexpr int kStepBytes = 4 * kVectorBytes;

  template <int kStep, int R, int V>
  static SLUICE_INLINE void add_step(Words (&sums)[R][V], const std::byte* weights,
                                     const int8x16_t (&inputs)[R], int first_row) {
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) {
      const auto quads = load<int8x16_t>(weights + kStep * kStepBytes + v * kVectorBytes);
      SLUICE_UNROLL
      for (int r = first_row; r < R; ++r) {
        sums[r][v] = bits_as<Words>(
            vdotq_laneq_s32(bits_as<int32x4_t>(sums[r][v]), quads, inputs[r], kStep));
        pin(sums[r][v]);
      }
    }
  }

  template <int R, int V>
  static SLUICE_INLINE void add_dots(Words (&sums)[R][V], const std::byte* weights,
                                     const std::byte* const (&rows)[R], size_t at, int first_row) {
    int8x16_t inputs[R] = {};
    SLUICE_UNROLL
    for (int r = first_row; r < R; ++r) inputs[r] = load<int8x16_t>(rows[r] + at);
    add_step<0>(sums, weights, inputs, first_row);
    add_step<1>(sums, weights, inputs, first_row);
    add_step<2>(sums, weights, inputs, first_row);
    add_step<3>(sums, weights, inputs, first_row);
  }

#if defined(__ARM_FEATURE_MATMUL_INT8)
  // smmla sums two rows by two outputs, where the rest of the code has one row by four. This turns
  // either arrangement into the other.
  template <int R, int V>
  static SLUICE_INLINE void rearrange(Words (&sums)[R][V]) {
    SLUICE_UNROLL
    for (int r = 0; r + 1 < R; r += 2) {
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v) {
        const Words upper = sums[r][v];
        sums[r][v] = __builtin_shufflevector(upper, sums[r + 1][v], 0, 1, 4, 5);
        sums[r + 1][v] = __builtin_shufflevector(upper, sums[r + 1][v], 2, 3, 6, 7);
      }
    }
  }

  static SLUICE_INLINE void add_block(Words& sums, int8x16_t two_rows, Words two_outputs) {
    sums = bits_as<Words>(
        vmmlaq_s32(bits_as<int32x4_t>(sums), two_rows, bits_as<int8x16_t>(two_outputs)));
    pin(sums);
  }

  template <int R, int V>
  static SLUICE_INLINE void round(Words (&sums)[R][V], const std::byte* weights,
                                  const std::byte* const (&rows)[R], size_t at) {
    SLUICE_UNROLL
    for (int k_step = 0; k_step < 4 && R > 1; k_step += 2) {
      int8x16_t pairs[R] = {};
      SLUICE_UNROLL
      for (int r = 0; r + 1 < R; r += 2) {
        pairs[r] = vcombine_s8(load<int8x8_t>(rows[r] + at + 4 * k_step),
                               load<int8x8_t>(rows[r + 1] + at + 4 * k_step));
      }
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v) {
        const auto first = load<Words>(weights + k_step * kStepBytes + v * kVectorBytes);
        const auto second = load<Words>(weights + (k_step + 1) * kStepBytes + v * kVectorBytes);
        const Words low = __builtin_shufflevector(first, second, 0, 4, 1, 5);
        const Words high = __builtin_shufflevector(first, second, 2, 6, 3, 7);
        SLUICE_UNROLL
        for (int r = 0; r + 1 < R; r += 2) {
          add_block(sums[r][v], pairs[r], low);
          add_block(sums[r + 1][v], pairs[r], high);
        }
      }
    }
    if constexpr (R % 2 != 0) add_dots(sums, weights, rows, at, R - 1);
  }
#else
  template <int R, int V>
  static SLUICE_INLINE void rearrange(Words (&/*sums*/)[R][V]) {}

  template <int R, int V>
  static SLUICE_INLINE void round(Words (&sums)[R][V], const std::byte* weights,
                                  const std::byte* const (&rows)[R], size_t at) {
    add_dots(sums, weights, rows, at, 0);
  }
#endif
};

}  // namespace sluice::cpu::SLUICE_ISA
