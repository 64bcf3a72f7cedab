#include <algorithm>
#include <cstring>
#include <iomanip>

#include "base/text.h"
#include "checks/checks.h"
#include "checks/scenario.h"

namespace sluice::checks {
namespace {

std::string describe(const Distance& distance) {
  return concat(std::setprecision(3), "relative L2 ", distance.relative_l2, ", top-1 agreement ",
                distance.top1_agreement, ", log-probability error ", distance.logprob_error);
}

bool same_bits(const Phase& a, const Phase& b) {
  return std::memcmp(a.logits.data(), b.logits.data(), a.logits.size() * sizeof(float)) == 0;
}

}  // namespace

void check_model(const Target& target, Size size, const std::string& quantize, const Report& report,
                 const std::string& expert_device) {
  const Checkpoint checkpoint = scenario_checkpoint(size);
  Scenario scenario(target, checkpoint, size, quantize, expert_device);
  const std::vector<Phase> first = scenario.run();
  const std::vector<Phase> second = scenario.run();
  Target cpu = real_target("cpu");
  // So that both round the same weights.
  cpu.device.profile.rotates_inputs = target.device.profile.rotates_inputs;
  const std::vector<Phase> expected = Scenario(cpu, checkpoint, size, quantize).run();

  const bool int8 = quantize == "w8a8";
  for (size_t i = 0; i < expected.size(); ++i) {
    const std::string name = concat(int8 ? "w8a8 " : "bf16 ", expected[i].name,
                                    expert_device == "cpu" ? ", experts on the CPU" : "");
    const Distance found = distance(first[i], expected[i]);
    report({name, found.within(int8 ? kW8a8Limit : kBf16Limit), describe(found)});
    const bool repeats = same_bits(first[i], second[i]);
    report({name + ", again", repeats,
            repeats ? "the same bits" : describe(distance(second[i], first[i]))});
  }
}

}  // namespace sluice::checks
