#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"

namespace sluice {

// A published model's sizes with random BF16 weights, cut to `layers` if that is given.
Checkpoint shaped_checkpoint(const std::string& shape, std::optional<int> layers);

}  // namespace sluice
