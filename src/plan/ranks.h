#pragma once

#include <string>

#include "sluice/options.h"
#include "spec/device.h"

namespace sluice {

struct RankLayout {
  int ranks = 1;
  int tp_size = 1;
  std::string ranks_reason;
  std::string tp_reason;
};

// Throws PlanError unless the device can have this many ranks.
void check_ranks(const Device& device, int ranks);

// What the options say, which is all that counts where there is no model.
RankLayout requested_ranks(const Device& device, const EngineOptions& options);

// The same, with the default for the host. Throws PlanError if the model cannot be divided so.
RankLayout plan_ranks(const ModelSpec& spec, const Device& device, const EngineOptions& options);

}  // namespace sluice
