// The whole-model check is worth only as much as its logits depend on each mechanism.

#include "checks/scenario.h"

#include <gtest/gtest.h>

#include <map>

#include "backend/devices.h"
#include "checkpoint/random_tensors.h"

namespace sluice::checks {
namespace {

void zero(Weight& weight) {
  if (!weight.present()) return;
  weight.source = random_weight("", weight.role, weight.rows, weight.cols, weight.stored, 0).source;
}

std::vector<Phase> run_on_cpu(const Checkpoint& checkpoint) {
  return Scenario(real_target("cpu"), checkpoint, Size::kTiny, "none").run();
}

TEST(Scenario, BreakingAnyMechanismExceedsTheLimits) {
  const std::map<std::string, void (*)(ModelSpec&, LayerWeights&)> faults = {
      {"no attention", [](ModelSpec&, LayerWeights& layer) { zero(layer.attention.out); }},
      {"no RoPE", [](ModelSpec& spec, LayerWeights&) { spec.attention.rope_frequencies.clear(); }},
      {"no delta rule", [](ModelSpec&, LayerWeights& layer) { zero(layer.delta.out); }},
      {"faster decay", [](ModelSpec&, LayerWeights& layer) { zero(layer.delta.dt_bias); }},
      {"no routing", [](ModelSpec&, LayerWeights& layer) { zero(layer.moe.router); }},
      {"no shared expert", [](ModelSpec&, LayerWeights& layer) { zero(layer.moe.shared.down); }}};
  const std::vector<Phase> expected = run_on_cpu(scenario_checkpoint(Size::kTiny));
  for (const auto& [name, inflict] : faults) {
    Checkpoint checkpoint = scenario_checkpoint(Size::kTiny);
    for (LayerWeights& layer : checkpoint.weights.layers) inflict(checkpoint.spec, layer);
    const std::vector<Phase> broken = run_on_cpu(checkpoint);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_GT(distance(broken[i], expected[i]).relative_l2, kW8a8Limit.relative_l2)
          << name << ", " << expected[i].name;
    }
  }
}

}  // namespace
}  // namespace sluice::checks
