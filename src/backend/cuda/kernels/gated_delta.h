#pragma once

#include "backend/cuda/kernels/views.h"

namespace sluice::cuda {

inline constexpr int kDeltaKeyDim = 128;   // shorter keys are padded to this
inline constexpr int kDeltaColumns = 32;   // of a head's state, per block
inline constexpr int kDeltaConvWidth = 4;  // narrower convolutions get leading taps of zero

// One layer, for one step. See DeltaSpec for the settings.
struct DeltaView {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  float norm_eps = 0;
  const float* taps = nullptr;     // [channels, kDeltaConvWidth]
  const float* rates = nullptr;    // [value_heads]: exp(A_log)
  const float* dt_bias = nullptr;  // [value_heads]
  const float* norm = nullptr;     // [padded_value_dim]

  Bf16* conv_states = nullptr;  // [slots, kDeltaConvWidth - 1, channels], the oldest first
  float* states = nullptr;      // [slots, value_heads, kDeltaKeyDim x padded_value_dim]

  float* queries_and_keys = nullptr;  // [rows, key_heads, q | k, kDeltaKeyDim], normalised
  float* values = nullptr;            // [rows, value_heads, padded_value_dim], then the results
  float* gates = nullptr;             // [rows, value_heads, decay | beta | two unused]

  constexpr int key_width() const { return key_heads * key_dim; }
  constexpr int output_width() const { return value_heads * value_dim; }
  constexpr int channels() const { return 2 * key_width() + output_width(); }
  constexpr int padded_value_dim() const {
    return (value_dim + kDeltaColumns - 1) / kDeltaColumns * kDeltaColumns;
  }
};

// The convolution and its state, the norms of queries and keys, and the gates.
void prepare_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                   Rows<Bf16> projected);

// The delta rule and its state.
void scan_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer);

// The gated norm.
void finish_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                  Rows<Bf16> projected, const EncodedRows& out);

}  // namespace sluice::cuda
