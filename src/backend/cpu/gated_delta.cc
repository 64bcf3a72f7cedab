#include "backend/cpu/gated_delta.h"

#include <algorithm>
#include <cmath>

namespace sluice::cpu {

CpuGatedDelta::CpuGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights)
    : context_(context),
      spec_(spec),
      conv_(weights.conv.size()),
      rates_(weights.a_log.read_floats()),
      dt_bias_(weights.dt_bias.read_floats()),
      norm_(weights.norm.read_floats()),
      state_floats_(context.kernels.delta_state_floats(spec)),
      slots_(sizeof(float) * state_floats_ * spec.key_heads * context.limits.state_slots) {
  const std::vector<float> by_channel = weights.conv.read_floats();
  for (size_t i = 0; i < by_channel.size(); ++i) {
    conv_[i % spec.conv_width * spec.conv_channels() + i / spec.conv_width] = by_channel[i];
  }
  for (float& rate : rates_) rate = -std::exp(rate);
  context.reserve_scratch(sizeof(float) * context.kernels.delta_scratch_floats(spec));
}

float* CpuGatedDelta::state(int slot, int key_head) const {
  return slots_.data<float>() +
         (static_cast<size_t>(slot) * spec_.key_heads + key_head) * state_floats_;
}

void CpuGatedDelta::apply(const Step& step, const CpuBuffer& projected, CpuBuffer& out) {
  out.cols = spec_.output_width();
  const DeltaLayer layer = {spec_, conv_.data(), rates_.data(), dt_bias_.data(), norm_.data()};
  const int tasks = static_cast<int>(step.sequences.size()) * spec_.key_heads;
  context_.pool.run(tasks, [&](int task, int thread) {
    const StepSequence& sequence = step.sequences[task / spec_.key_heads];
    const int head = task % spec_.key_heads;

    // The state evolves in the slot where it ends up, and is copied to the others on the way.
    float* working = state(sequence.state_writes.back().slot, head);
    if (!sequence.has_initial_state) {
      std::fill_n(working, state_floats_, 0);
    } else if (const float* initial = state(sequence.read_slot, head); initial != working) {
      std::copy_n(initial, state_floats_, working);
    }
    int row = sequence.first_row;
    for (const StateWrite& write : sequence.state_writes) {
      const int tokens = write.position + 1 - step.positions[row];
      context_.kernels.gated_delta({.layer = &layer,
                                    .key_head = head,
                                    .tokens = tokens,
                                    .projected = projected.row(row),
                                    .out = out.row(row),
                                    .state = working,
                                    .scratch = context_.scratch<float>(thread)});
      if (float* saved = state(write.slot, head); saved != working)
        std::copy_n(working, state_floats_, saved);
      row += tokens;
    }
  });
}

}  // namespace sluice::cpu
