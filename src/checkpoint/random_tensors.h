#pragma once

#include <functional>
#include <string>
#include <utility>

#include "checkpoint/model_weights.h"

namespace sluice {

// Uniform values that are a pure function of the name and the place, made as they are read.
Weight random_weight(const std::string& name, Role role, int rows, int cols, DType dtype,
                     float deviation, float mean = 0);

// The same for quantised matrices, which use every code and uneven scales.
Weight random_codes(const std::string& name, Role role, int rows, int cols, DType dtype,
                    Scaling scaling, float deviation);

// Stands in for a checkpoint, for estimates and benchmarks. The gains keep activations finite and
// let each token's embedding decide its route, so that distinct tokens spread over the experts.
class RandomTensors : public TensorProvider {
 public:
  using DTypeOf = std::function<DType(const std::string& name, Role role)>;

  explicit RandomTensors(DTypeOf dtype_of) : dtype_of_(std::move(dtype_of)) {}

  bool has(const std::string& /*name*/) const override { return false; }
  Weight take(const std::string& name, const Shape& shape, Role role) override;

 private:
  DTypeOf dtype_of_;
};

}  // namespace sluice
