#include "checks/moe_layers.h"

#include <cmath>

#include "base/text.h"
#include "checkpoint/random_tensors.h"

namespace sluice::checks {

// The batches give an expert from less than one row to several tiles of the largest shape.
MoeShape shape_of(Size size) {
  if (size == Size::kTiny) {
    return {{.experts = 8, .top_k = 2, .width = 128, .shared_width = 192},
            320,
            {600, 160, 70, 40, 17, 5, 1}};
  }
  return {{.experts = 256, .top_k = 8, .width = 512, .shared_width = 512},
          2048,
          {8192, 3000, 1200, 512, 300, 100, 33, 16, 5, 1}};
}

MoeWeights random_layer(const MoeShape& shape, DType format) {
  int made = 0;
  const auto matrix = [&](int rows, int cols, DType dtype) {
    Weight weight = random_weight(concat("matrix", made++), Role::kExperts, rows, cols,
                                  DType::kBf16, 1 / std::sqrt(static_cast<float>(cols)));
    weight.format = dtype;
    return weight;
  };
  const auto ffn = [&](int width) {
    return FfnWeights{matrix(width, shape.hidden, format), matrix(width, shape.hidden, format),
                      matrix(shape.hidden, width, format)};
  };
  MoeWeights weights;
  weights.router = matrix(shape.spec.experts, shape.hidden, DType::kBf16);
  weights.shared_gate = matrix(1, shape.hidden, DType::kBf16);
  weights.shared = ffn(shape.spec.shared_width);
  for (int expert = 0; expert < shape.spec.experts; ++expert)
    weights.experts.push_back(ffn(shape.spec.width));
  return weights;
}

}  // namespace sluice::checks
