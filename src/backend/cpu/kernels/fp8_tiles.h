#pragma once

// FP8 panels on the vector unit. Each span is summed by itself and then scaled into the totals.

#include <algorithm>

#include "backend/cpu/kernels/tiles.h"

namespace sluice::cpu::SLUICE_ISA {

// What `multiply_in_vectors` calls for FP8. It converts the weights in registers.
template <Scaled Format, int R, int V>
__attribute__((noinline)) void multiply_tile(const PanelProduct& product, int first_row,
                                             int first_vector, Prefetch prefetch) {
  // Enough for 16-bit scales with every block.
  constexpr int kBlockLines = ceil_div(V * (kBlockSteps * Format::kWeightBytes + 2 * kLanes), 64);
  float* const place = product.sums + first_row * kPanelWidth + first_vector * kLanes;
  const Scaling& scaling = product.scaling;
  const size_t span_inputs = span_cols(scaling) / Format::kGroup * Format::kInputBytes;
  const size_t all_inputs = static_cast<size_t>(product.k_steps) * Format::kInputBytes;

  Floats totals[R][V];
  RowPointers<R> inputs;
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    inputs[r] = product.inputs[first_row + r] + product.input_offset;
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v)
      totals[r][v] = product.accumulate ? load(place + r * kPanelWidth + v * kLanes) : Floats{};
  }

  Floats scales[kPanelVectors];
  std::ranges::fill(scales, splat(1));
  const std::byte* weights = product.weights;
  for (size_t at = 0; at < all_inputs;) {
    if (scaling.group > 0) weights = load_scales(scaling.type, weights, scales);
    const size_t end = std::min(at + span_inputs, all_inputs);
    Floats sums[R][V] = {};
    do {
      if constexpr (!kTileStreams<Format, R>) prefetch.advance();
      Format::add_block(
          sums, weights + first_vector * Format::kPairBytes, inputs,
          at, [&]([[maybe_unused]] int pair) __attribute__((always_inline)) {
            if constexpr (kTileStreams<Format, R>)
              prefetch.stream<kBlockLines, Format::kBlockPairs>(pair);
          });
      weights += kBlockSteps * kPanelStepBytes<Format>;
      at += kBlockSteps * Format::kInputBytes;
    } while (at < end);
    SLUICE_UNROLL
    for (int r = 0; r < R; ++r) {
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v)
        totals[r][v] = mul_add(sums[r][v], scales[first_vector + v], totals[r][v]);
    }
  }
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) {
    SLUICE_UNROLL
    for (int v = 0; v < V; ++v) store(totals[r][v], place + r * kPanelWidth + v * kLanes);
  }
}

// Expands a few blocks at a time in L1, where the float tiles take them.
inline void multiply_expanded_fp8(const PanelProduct& product) {
  using Format = Fp8Format;
  using Expanded = Format::Expanded;
  constexpr int kRunBlocks = 4;
  constexpr int kExpandedSteps = kScaleBlock / Expanded::kGroup;  // of a block
  const int blocks = product.k_steps / kBlockSteps;
  const int span_blocks = span_cols(product.scaling) / kScaleBlock;
  Words expanded[kRunBlocks][kExpandedSteps * kPanelVectors];
  alignas(64) float sums[kMaxGemmRows * kPanelWidth];
  Floats scales[kPanelVectors];
  std::ranges::fill(scales, splat(1));

  const std::byte* weights = product.weights;
  for (int span = 0; span < blocks; span += span_blocks) {
    if (product.scaling.group > 0) weights = load_scales(product.scaling.type, weights, scales);
    const int end = std::min(span + span_blocks, blocks);
    for (int first = span; first < end; first += kRunBlocks) {
      const int count = std::min(kRunBlocks, end - first);
      const std::byte* upcoming = product.upcoming + (weights - product.weights);
      for (int block = 0; block < count; ++block) {
        Format::expand_block(weights, expanded[block]);
        weights += kBlockSteps * kPanelStepBytes<Format>;
      }
      multiply_in_vectors<Expanded>(
          {.weights = reinterpret_cast<const std::byte*>(expanded),
           .k_steps = count * kExpandedSteps,
           .inputs = product.inputs,
           .input_offset = product.input_offset + first * kBlockSteps * Format::kInputBytes,
           .rows = product.rows,
           .sums = sums,
           .sum_stride = kPanelWidth,
           .accumulate = first > span,
           .upcoming = upcoming},
          block_bytes<Format>(product.scaling) * kRoundSteps / kExpandedSteps);
    }
    const bool accumulate = product.accumulate || span > 0;
    float* const totals = product.sums;
    for (int at = 0, floats = product.rows * kPanelWidth; at < floats;) {
      SLUICE_UNROLL
      for (const Floats& scale : scales) {
        store(mul_add(load(sums + at), scale, accumulate ? load(totals + at) : Floats{}),
              totals + at);
        at += kLanes;
      }
    }
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
