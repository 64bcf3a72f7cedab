#pragma once

#include "checks/checks.h"

namespace sluice::checks {

struct MoeShape {
  MoeSpec spec;
  int hidden;
  std::vector<int> batches;  // the largest first
};

MoeShape shape_of(Size size);

MoeWeights random_layer(const MoeShape& shape, DType format);

}  // namespace sluice::checks
