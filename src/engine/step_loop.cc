#include "engine/step_loop.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/numbers.h"

namespace sluice {
namespace {

// A pure function, so that a sequence's draws owe nothing to its batch mates or its history.
float uniform_draw(uint64_t seed, int position) {
  return static_cast<float>(mix_bits(mix_bits(seed) + position) >> 40) * 0x1p-24F;
}

void fail_as_not_finite(Sequence& sequence) {
  sequence.finish_reason = FinishReason::kError;
  sequence.error = "the model's logits are not finite; its weights may be damaged";
}

const ModelWeights& in_planned_formats(ModelWeights& weights, const Plan& plan) {
  plan.assign_formats(weights);
  return weights;
}

}  // namespace

StepLoop::StepLoop(Checkpoint checkpoint, const Plan& plan, std::unique_ptr<Backend> backend,
                   const LoadProgress& progress)
    : vocab_size_(checkpoint.spec.vocab_size),
      backend_(std::move(backend)),
      decoder_(*backend_, checkpoint.spec, in_planned_formats(checkpoint.weights, plan), progress),
      factory_(vocab_size_, plan.limits.max_model_len, checkpoint.sampling_defaults),
      scheduler_(plan.limits),
      sampled_(plan.limits.max_outputs) {
  sample_requests_.reserve(plan.limits.max_outputs);
}

void StepLoop::step() {
  const Step& step = scheduler_.schedule();
  if (step.rows() == 0) return;
  Buffer& logits = decoder_.forward(step);
  sample(logits);
  int output = 0;
  for (const Scheduled& share : scheduler_.scheduled()) {
    if (share.outputs > 0) deliver(share, logits, output);
    share.sequence->computed += share.rows;
    output += share.outputs;
  }
}

void StepLoop::sample(Buffer& logits) {
  sample_requests_.clear();
  for (const Scheduled& share : scheduler_.scheduled()) {
    const Sequence& sequence = *share.sequence;
    if (share.outputs == 0 || sequence.scores()) continue;
    SampleRequest& request = sample_requests_.emplace_back(sequence.sampling);
    request.draw = uniform_draw(sequence.seed, sequence.length());
    request.history = sequence.tokens;
  }
  backend_->sample(logits, sample_requests_, std::span(sampled_).first(sample_requests_.size()));
}

void StepLoop::deliver(const Scheduled& share, const Buffer& logits, int first_output) {
  Sequence& sequence = *share.sequence;
  if (sequence.scores()) {
    const auto width = static_cast<size_t>(vocab_size_);
    const std::span<float> rows =
        sequence.logits.subspan(sequence.computed * width, share.rows * width);
    backend_->read(logits, first_output, rows);
    if (sequence.computed + share.rows == sequence.length())
      sequence.finish_reason = FinishReason::kLength;
    if (!std::ranges::all_of(rows, [](float logit) { return std::isfinite(logit); }))
      fail_as_not_finite(sequence);
    return;
  }
  const Token token = sampled_[first_output];
  if (token == kNoToken) return fail_as_not_finite(sequence);
  sequence.tokens.push_back(token);
  if (std::ranges::binary_search(sequence.stop_tokens, token)) {
    sequence.finish_reason = FinishReason::kStop;
  } else if (sequence.length() == sequence.max_length) {
    sequence.finish_reason = FinishReason::kLength;
  }
}

}  // namespace sluice
