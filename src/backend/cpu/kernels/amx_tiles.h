#pragma once

// INT8 and BF16 panels on AMX. Sixteen K-steps of one vector of a panel are a tile of weights as
// they stand.

#include <type_traits>

#include "backend/cpu/kernels/amx.h"
#include "backend/cpu/kernels/tiles.h"

namespace sluice::cpu::SLUICE_ISA::amx {

inline constexpr size_t kWeightStride = kPanelStepBytes<Int8Format>;
static_assert(kWeightStride == kPanelStepBytes<Bf16Format>);

// Some rows times some K-steps of a panel.
struct Block {
  const std::byte* weights;
  const std::byte* inputs;
  size_t input_stride;
  float* sums;
  size_t sum_stride;  // in floats
  int rounds;         // of kTileSteps, or one shorter
  bool accumulate;

  template <int kTile>
  SLUICE_INLINE void start_sums(int row, int vector) const {
    if (!accumulate) return zero_tile<kTile>();
    load_tile<kTile>(sums + row * sum_stride + vector * kLanes, sum_stride * sizeof(float));
  }
  template <int kTile>
  SLUICE_INLINE void store_sums(int row, int vector) const {
    store_tile<kTile>(sums + row * sum_stride + vector * kLanes, sum_stride * sizeof(float));
  }
  const std::byte* weights_at(int round, int vector) const {
    return weights + round * kTileSteps * kWeightStride + vector * kVectorBytes;
  }
  const std::byte* inputs_at(int round, int row) const {
    return inputs + row * input_stride + round * kTileSteps * kStepBytes;
  }
};

template <Weights kKind>
SLUICE_INLINE void add_across_panel(const std::byte* inputs, size_t input_stride,
                                    const std::byte* weights) {
  load_tile<kInputs>(inputs, input_stride);
  load_tile<kWeights>(weights, kWeightStride);
  add_product<kKind, 0, kInputs, kWeights>();
  load_tile<kWeights + 1>(weights + kVectorBytes, kWeightStride);
  add_product<kKind, 1, kInputs, kWeights + 1>();
  load_tile<kWeights>(weights + 2 * kVectorBytes, kWeightStride);
  add_product<kKind, 2, kInputs, kWeights>();
  load_tile<kWeights + 1>(weights + 3 * kVectorBytes, kWeightStride);
  add_product<kKind, 3, kInputs, kWeights + 1>();
}

SLUICE_INLINE void zero_sums() {
  zero_tile<0>();
  zero_tile<1>();
  zero_tile<2>();
  zero_tile<3>();
}

template <typename Vector>
SLUICE_INLINE void store_sums(Vector (&sums)[kTileRows][kPanelVectors]) {
  store_tile<0>(&sums[0][0], sizeof(sums[0]));
  store_tile<1>(&sums[0][1], sizeof(sums[0]));
  store_tile<2>(&sums[0][2], sizeof(sums[0]));
  store_tile<3>(&sums[0][3], sizeof(sums[0]));
}

// One tile of rows across the whole panel.
template <Weights kKind>
SLUICE_INLINE void multiply_short(const Block block, Prefetch& prefetch) {
  block.start_sums<0>(0, 0);
  block.start_sums<1>(0, 1);
  block.start_sums<2>(0, 2);
  block.start_sums<3>(0, 3);
  for (int round = 0; round < block.rounds; ++round) {
    add_across_panel<kKind>(block.inputs_at(round, 0), block.input_stride,
                            block.weights_at(round, 0));
    prefetch.advance();
  }
  block.store_sums<0>(0, 0);
  block.store_sums<1>(0, 1);
  block.store_sums<2>(0, 2);
  block.store_sums<3>(0, 3);
}

// Two tiles of rows across two vectors of the panel, from `vector` on.
template <Weights kKind>
SLUICE_INLINE void multiply_tall(const Block block, int vector, Prefetch& prefetch) {
  block.start_sums<0>(0, vector);
  block.start_sums<1>(0, vector + 1);
  block.start_sums<2>(kTileRows, vector);
  block.start_sums<3>(kTileRows, vector + 1);
  for (int round = 0; round < block.rounds; ++round) {
    load_tile<kInputs>(block.inputs_at(round, 0), block.input_stride);
    stream_tile<kWeights>(block.weights_at(round, vector), kWeightStride);
    add_product<kKind, 0, kInputs, kWeights>();
    stream_tile<kWeights + 1>(block.weights_at(round, vector + 1), kWeightStride);
    add_product<kKind, 1, kInputs, kWeights + 1>();
    load_tile<kInputs + 1>(block.inputs_at(round, kTileRows), block.input_stride);
    add_product<kKind, 2, kInputs + 1, kWeights>();
    add_product<kKind, 3, kInputs + 1, kWeights + 1>();
    prefetch.advance();
  }
  block.store_sums<0>(0, vector);
  block.store_sums<1>(0, vector + 1);
  block.store_sums<2>(kTileRows, vector);
  block.store_sums<3>(kTileRows, vector + 1);
}

inline size_t input_stride(const PanelProduct& product) {
  return product.rows > 1 ? product.inputs[1] - product.inputs[0] : 0;
}

// `k_steps` of the product's from `first_k_step` on: whole tiles, or less than one.
template <Weights kKind>
void multiply_k_steps(const PanelProduct& product, int first_k_step, int k_steps,
                      Registers& registers) {
  const int passes = ceil_div(product.rows, kTileRows);
  const size_t round_bytes = std::min(k_steps, kTileSteps) * kWeightStride;
  Prefetch prefetch = {product.upcoming + first_k_step * kWeightStride, round_bytes / passes};
  for (int row = 0; row < product.rows; row += 2 * kTileRows) {
    const int rows = std::min(2 * kTileRows, product.rows - row);
    registers.shape(rows, std::min(k_steps, kTileSteps));
    const Block block = {
        .weights = product.weights + first_k_step * kWeightStride,
        .inputs = product.inputs[row] + product.input_offset + first_k_step * kStepBytes,
        .input_stride = input_stride(product),
        .sums = product.sums + row * product.sum_stride,
        .sum_stride = product.sum_stride,
        .rounds = ceil_div(k_steps, kTileSteps),
        .accumulate = product.accumulate || first_k_step > 0};
    if (rows <= kTileRows) {
      multiply_short<kKind>(block, prefetch);
    } else {
      for (int vector = 0; vector < kPanelVectors; vector += 2)
        multiply_tall<kKind>(block, vector, prefetch);
    }
  }
}

template <typename Format>
void multiply_panel(const PanelProduct& product) {
  constexpr bool kIsInt8 = std::is_same_v<Format, Int8Format>;
  constexpr Weights kKind = kIsInt8 ? Weights::kUnsignedBytes : Weights::kBf16;
  const int rest = product.k_steps % kTileSteps;
  Registers registers;
  if (product.k_steps > rest)
    multiply_k_steps<kKind>(product, 0, product.k_steps - rest, registers);
  if (rest > 0) multiply_k_steps<kKind>(product, product.k_steps - rest, rest, registers);
}

}  // namespace sluice::cpu::SLUICE_ISA::amx
