#pragma once

// Checks and reads the caller's tensors. What is wrong with them is a RequestError.

#include <cstdint>
#include <span>

#include "checkpoint/model_weights.h"
#include "plan/precision.h"
#include "sluice/moe.h"

namespace sluice {

struct DescribedLayer {
  MoeSpec spec;
  int hidden_size = 0;
  MoeWeights weights;  // those of the `local` experts and the shared one can be read
};

DescribedLayer describe_layer(const MoeLayerView& layer, ExpertRange local, Quantize quantize);

// Returns the number of tokens.
int64_t check_tokens(const MoeTokens& tokens, const MoeSpec& spec, int hidden_size);

// Fills `out` from a row of a matrix, or with one value of a vector.
void read_row(const TensorView& view, int64_t row, std::span<float> out);
void read_row(const TensorView& view, int64_t row, std::span<int32_t> out);

}  // namespace sluice
