#pragma once

#include "backend/reference/math.h"
#include "spec/step.h"

namespace sluice::reference {

Token sample(const SamplingMetadata& request, Row logits);

}  // namespace sluice::reference
