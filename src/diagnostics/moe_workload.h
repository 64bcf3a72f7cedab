#pragma once

// Random weights and tokens for timing the operator.

#include <cstdint>
#include <vector>

#include "sluice/moe.h"
#include "spec/model_spec.h"

namespace sluice {

// Each expert's matrix is a window on one random matrix, a row further down than the last one's.
// Packing gives each its own memory, so they cost what real ones do but are quick to make.
class RandomExperts {
 public:
  RandomExperts(const MoeSpec& spec, int hidden_size, DType format);
  RandomExperts(const RandomExperts&) = delete;
  RandomExperts& operator=(const RandomExperts&) = delete;

  const MoeLayerView& view() const { return view_; }

 private:
  // `stack` is 0 for a single matrix.
  MatrixView add_matrix(int stack, int rows, int cols);
  FfnView add_ffn(int stack, int width, int hidden_size);

  DType format_;
  std::vector<std::vector<uint16_t>> values_;
  std::vector<std::vector<float>> scales_;
  MoeLayerView view_;
};

// Expert e is chosen in proportion to (e + 1)^-skew, so any skew loads the first ranks most.
class RandomTokens {
 public:
  RandomTokens(const MoeSpec& spec, int hidden_size, int tokens, double skew);

  MoeTokens view(int first, int count) const;

 private:
  int top_k_;
  int hidden_size_;
  std::vector<uint16_t> hidden_;
  std::vector<int32_t> ids_;
  std::vector<float> weights_;
};

}  // namespace sluice
