#include "backend/cpu/ple.h"

#include <algorithm>
#include <cmath>

namespace sluice::cpu {

CpuPle::CpuPle(Context& context, const HyperConnectionSpec& streams, const PleSpec& spec,
               const PleWeights& weights, CacheStore& cache)
    : context_(context),
      streams_(streams),
      spec_(spec),
      key_norm_(weights.key_norm.read_floats()),
      query_norm_(weights.query_norm.read_floats()),
      conv_norm_(weights.conv_norm.read_floats()),
      taps_(weights.conv.size()),
      slots_(reinterpret_cast<float*>(
          cache.add_pool(CacheKind::kStateSlot, context.limits.state_slots,
                         sizeof(float) * spec.conv_history() * streams.width()))) {
  const std::vector<float> by_channel = weights.conv.read_floats();
  for (size_t i = 0; i < by_channel.size(); ++i)
    taps_[i % spec.conv_width * streams.width() + i / spec.conv_width] = by_channel[i];
  context.reserve_scratch(sizeof(float) * streams.hidden_size);
}

float* CpuPle::saved(int slot, int position) const {
  const size_t history = spec_.conv_history();
  return slots_ + (slot * history + position % history) * streams_.width();
}

const float* CpuPle::input_at(const Step& step, const StepSequence& sequence,
                              const CpuBuffer& projected, int position) const {
  const int row = position - step.positions[sequence.first_row];
  if (row >= 0) return projected.row(sequence.first_row + row);
  return position >= 0 ? saved(sequence.read_slot, position) : nullptr;
}

void CpuPle::gate(float* projected, float* streams, float* scratch) const {
  const Kernels& kernels = context_.kernels;
  const int size = streams_.hidden_size;
  const float eps = streams_.norm_eps;
  const float* value = projected + streams_.width();
  for (int at = 0; at < streams_.width(); at += size) {
    float* key = projected + at;
    kernels.rms_norm(key, &key_norm_[at], size, eps, key);
    kernels.rms_norm(streams + at, &query_norm_[at], size, eps, scratch);
    const float score = kernels.dot(key, scratch, size) / std::sqrt(static_cast<float>(size));
    const float gate = 1 / (1 + std::exp(-std::copysign(std::sqrt(std::abs(score)), score)));
    std::transform(value, value + size, key, [&](float x) { return x * gate; });
    kernels.add_scaled(key, 1, size, streams + at);
    kernels.rms_norm(key, &conv_norm_[at], size, eps, key);
  }
}

void CpuPle::apply(const Step& step, const CpuBuffer& projected, const CpuBuffer& streams) const {
  context_.for_each_row(step.rows(), [&](int row, int thread) {
    gate(projected.row(row), streams.row(row), context_.scratch<float>(thread));
  });
  context_.for_each_row(step.rows(), [&](int row, int) {
    const float* inputs[kMaxConvWidth];
    for (int tap = 0; tap < spec_.conv_width; ++tap) {
      inputs[tap] = input_at(step, step.sequence_of(row), projected,
                             step.positions[row] - spec_.conv_history() + tap * spec_.ngram_size);
    }
    context_.kernels.add_convolution(inputs, taps_.data(), spec_.conv_width, streams_.width(),
                                     streams.row(row));
  });
  // Only a sequence's last write can be to the slot that it read.
  context_.pool.run(static_cast<int>(step.sequences.size()), [&](int index, int) {
    const StepSequence& sequence = step.sequences[index];
    for (const auto [last, slot] : step.state_writes_of(sequence)) {
      for (int position = std::max(0, last + 1 - spec_.conv_history()); position <= last;
           ++position) {
        const float* input = input_at(step, sequence, projected, position);
        if (input != saved(slot, position))
          std::copy_n(input, streams_.width(), saved(slot, position));
      }
    }
  });
}

}  // namespace sluice::cpu
