#include "backend/cpu/gated_delta.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace sluice::cpu {
namespace {

bool stays_in_its_slot(const Step& step, const StepSequence& sequence) {
  return sequence.has_initial_state &&
         sequence.read_slot == step.state_writes_of(sequence).back().slot;
}

}  // namespace

CpuGatedDelta::CpuGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                             CacheStore& cache)
    : context_(context),
      spec_(spec),
      conv_(weights.conv.size()),
      rates_(weights.a_log.read_floats()),
      dt_bias_(weights.dt_bias.read_floats()),
      norm_(weights.norm.read_floats()),
      state_floats_(context.kernels.delta_state_floats(spec)),
      slots_(cache.add_pool(CacheKind::kStateSlot, context.limits.state_slots,
                            sizeof(float) * state_floats_ * spec.key_heads)) {
  const std::vector<float> by_channel = weights.conv.read_floats();
  for (size_t i = 0; i < by_channel.size(); ++i) {
    conv_[i % spec.conv_width * spec.conv_channels() + i / spec.conv_width] = by_channel[i];
  }
  for (float& rate : rates_) rate = -std::exp(rate);
  layer_ = {spec_, conv_.data(), rates_.data(), dt_bias_.data(), norm_.data()};
  const size_t token_bytes = sizeof(float) * context.kernels.delta_channels(spec);
  context.reserve_scratch(token_bytes * kDeltaBlockTokens);
  context.between_stages.reserve(
      staged_bytes(context.kernels, spec, context.limits.max_batched_tokens, context.pool.size()));
}

size_t CpuGatedDelta::staged_bytes(const Kernels& kernels, const DeltaSpec& spec, int max_rows,
                                   int threads) {
  if (spec.key_heads >= threads) return 0;
  return sizeof(float) * kernels.delta_channels(spec) * spec.key_heads * max_rows;
}

float* CpuGatedDelta::state(int slot, int key_head) const {
  return reinterpret_cast<float*>(slots_) +
         (static_cast<size_t>(slot) * spec_.key_heads + key_head) * state_floats_;
}

// The state evolves in the slot where it ends up, and is copied to the others on the way.
void CpuGatedDelta::begin(const Step& step, const StepSequence& sequence, int head) const {
  if (stays_in_its_slot(step, sequence)) return;
  float* working = state(step.state_writes_of(sequence).back().slot, head);
  if (sequence.has_initial_state) {
    std::copy_n(state(sequence.read_slot, head), state_floats_, working);
  } else {
    std::fill_n(working, state_floats_, 0);
  }
}

DeltaRun CpuGatedDelta::segment_of(const Call& call, const StepSequence& sequence, int head,
                                   size_t segment) const {
  const std::span<const StateWrite> writes = call.step.state_writes_of(sequence);
  if (segment >= writes.size()) return {};
  const int start = call.step.positions[sequence.first_row];
  const int first = segment == 0 ? start : writes[segment - 1].position + 1;
  const int row = sequence.first_row + first - start;
  return {.layer = &layer_,
          .key_head = head,
          .tokens = writes[segment].position + 1 - first,
          .projected = call.projected.row(row),
          .out = call.out.row(row),
          .state = state(writes.back().slot, head)};
}

void CpuGatedDelta::save(const DeltaRun& run, const StateWrite& write) const {
  if (float* saved = state(write.slot, run.key_head); saved != run.state)
    context_.kernels.copy_delta_state(run.state, state_floats_, saved);
}

void CpuGatedDelta::apply(const Step& step, const CpuBuffer& projected, CpuBuffer& out) {
  out.cols = spec_.output_width();
  const Call call = {step, projected, out};
  const int heads = static_cast<int>(step.sequences.size()) * spec_.key_heads;
  if (heads < context_.pool.size()) return apply_in_stages(call, heads);
  // Decoding is bound by memory, and one head's prefetches run on into the state of the next.
  const bool decodes = std::ranges::all_of(step.sequences, [](const StepSequence& sequence) {
    return sequence.rows <= kDeltaWindowTokens;
  });
  const int tasks = decodes ? std::min(heads, ceil_div(context_.balanced_tasks(), 2)) : heads;
  context_.pool.run(tasks, [&](int task, int thread) {
    const Range share = Range::part_of(heads, tasks, task);
    for (int head = share.first; head < share.end(); ++head)
      apply_head(call, step.sequences[head / spec_.key_heads], head % spec_.key_heads, thread);
  });
}

void CpuGatedDelta::apply_head(const Call& call, const StepSequence& sequence, int head,
                               int thread) const {
  begin(call.step, sequence, head);
  for (size_t segment = 0; segment < sequence.state_writes.size; ++segment) {
    DeltaRun run = segment_of(call, sequence, head, segment);
    run.mixed = context_.scratch<float>(thread);
    context_.kernels.gated_delta(run);
    save(run, call.step.state_writes_of(sequence)[segment]);
  }
}

void CpuGatedDelta::apply_in_stages(const Call& call, int heads) const {
  const Kernels& kernels = context_.kernels;
  const auto sequence_of = [&](int head) -> const StepSequence& {
    return call.step.sequences[head / spec_.key_heads];
  };
  if (!std::ranges::all_of(call.step.sequences,
                           std::bind_front(stays_in_its_slot, std::cref(call.step)))) {
    context_.pool.run(
        heads, [&](int head, int) { begin(call.step, sequence_of(head), head % spec_.key_heads); });
  }

  size_t segments = 0;
  for (const StepSequence& sequence : call.step.sequences)
    segments = std::max(segments, sequence.state_writes.size);
  for (size_t segment = 0; segment < segments; ++segment) {
    const auto run_of = [&](int head) {
      const StepSequence& sequence = sequence_of(head);
      DeltaRun run = segment_of(call, sequence, head % spec_.key_heads, segment);
      const size_t row = static_cast<size_t>(run.key_head) * call.step.rows() + sequence.first_row;
      run.mixed = context_.between_stages.data<float>() + row * kernels.delta_channels(spec_);
      return run;
    };
    int blocks = 0;
    for (int head = 0; head < heads; head += spec_.key_heads)
      blocks = std::max(blocks, ceil_div(run_of(head).tokens, kDeltaBlockTokens));
    const auto for_each_block = [&](auto use) {
      context_.pool.run(heads * blocks, [&](int task, int) {
        const DeltaRun run = run_of(task / blocks);
        if (task % blocks * kDeltaBlockTokens < run.tokens) use(task / blocks, run, task % blocks);
      });
    };

    for_each_block([&](int, const DeltaRun& run, int block) { kernels.delta_mix(run, block); });
    const int strips = kernels.delta_strips(spec_);
    context_.pool.run(heads * strips, [&](int task, int) {
      if (const DeltaRun run = run_of(task / strips); run.tokens > 0)
        kernels.delta_recur(run, task % strips);
    });
    for_each_block([&](int head, const DeltaRun& run, int block) {
      kernels.delta_finish(run, block);
      if (block == 0) save(run, call.step.state_writes_of(sequence_of(head))[segment]);
    });
  }
}

}  // namespace sluice::cpu
