#include "executor/handshake.h"

#include <sstream>

#include "base/numbers.h"
#include "base/text.h"

namespace sluice {

uint64_t fingerprint(const Checkpoint& checkpoint) {
  constexpr int kExpertsPerSample = 97;
  uint64_t hash = 0;
  int expert_matrices = 0;
  const auto mix_in = [&](const std::string& bytes) {
    for (const unsigned char byte : bytes) hash = mix_bits(hash + byte);
  };
  checkpoint.weights.for_each([&](const Weight& weight) {
    mix_in(concat(weight.name, weight.rows, 'x', weight.cols, dtype_name(weight.stored)));
    if (weight.role == Role::kExperts && expert_matrices++ % kExpertsPerSample != 0) return;
    std::string row(row_bytes(weight.stored, weight.cols), 0);
    std::vector<float> scales(weight.stored_scaling.per_row(weight.cols));
    weight.source->read(0, 1, row.data(), scales.data());
    mix_in(row);
  });
  return hash;
}

std::string plan_with_placements(const Plan& plan) {
  std::ostringstream text;
  text << plan.json() << '\n';
  for (const Placement& placement : plan.placements()) {
    for (const std::vector<int>& experts : placement.experts_of_rank)
      text << "experts " << join(experts) << '\n';
  }
  return text.str();
}

}  // namespace sluice
