#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/backend.h"
#include "plan/plan.h"

namespace sluice {

// What some steps did, summed over them.
struct Work {
  int64_t steps = 0;
  int64_t tokens = 0;  // the rows, but for rejected drafts
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t sequences = 0;
  int64_t keys_attended = 0;    // by every row
  int64_t keys_of_outputs = 0;  // by the output rows alone
  int64_t keys_read = 0;        // once per sequence
  int64_t blocks_scored = 0;    // by the indexer, for every row
  int64_t blocks_read = 0;      // once per sequence
  int64_t experts_hit = 0;      // over all MoE layers
};

// Seconds at a device's best rates. Arithmetic and reading could overlap entirely.
struct Cost {
  double min_seconds() const { return std::max(arithmetic, reading); }
  void operator+=(const Cost& more) {
    arithmetic += more.arithmetic;
    reading += more.reading;
  }

  double arithmetic = 0;
  double reading = 0;
};

// The work's arithmetic, and one read a step of the weights, keys and state that it used. Only
// matrix products, the delta rule and attention are counted, and only for the rows that need them.
ByOp<Cost> min_costs(const Work& work, const ModelSpec& spec, const Plan& plan,
                     const DeviceRates& rates);

}  // namespace sluice
