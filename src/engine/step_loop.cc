#include "engine/step_loop.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/numbers.h"
#include "engine/orders.h"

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

void list_samples(std::span<const Scheduled> shares, std::vector<SampleRequest>& samples) {
  samples.clear();
  for (const Scheduled& share : shares) {
    const Sequence& sequence = *share.sequence;
    if (share.outputs == 0 || sequence.scores()) continue;
    SampleRequest& request = samples.emplace_back(sequence.sampling);
    request.draw = uniform_draw(sequence.seed, sequence.length());
    request.history = sequence.tokens;
  }
}

void append_token(Sequence& sequence, Token token) {
  if (token == kNoToken) return fail_as_not_finite(sequence);
  sequence.tokens.push_back(token);
  if (std::ranges::binary_search(sequence.stop_tokens, token)) {
    sequence.finish_reason = FinishReason::kStop;
  } else if (sequence.length() == sequence.max_length) {
    sequence.finish_reason = FinishReason::kLength;
  }
}

}  // namespace

StepLoop::StepLoop(Checkpoint checkpoint, const Plan& plan, std::unique_ptr<Backend> backend,
                   Transport* transport, const LoadProgress& progress)
    : vocab_size_(checkpoint.spec.vocab_size),
      transport_(transport),
      backend_(std::move(backend)),
      decoder_(*backend_, checkpoint.spec, in_planned_formats(checkpoint.weights, plan),
               plan.placements(), progress),
      factory_(vocab_size_, plan.limits.max_model_len, checkpoint.sampling_defaults),
      sampled_(plan.limits.max_outputs) {
  ranks_.reserve(plan.ranks);
  for (int rank = 0; rank < plan.ranks; ++rank) ranks_.emplace_back(plan.limits);
}

void StepLoop::add(Sequence& sequence) {
  const auto load = [](const Rank& rank) { return rank.scheduler.sequences(); };
  std::ranges::min_element(ranks_, {}, load)->scheduler.add(sequence);
}

bool StepLoop::idle() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.scheduler.idle(); });
}

void StepLoop::retire() {
  for (Rank& rank : ranks_) rank.scheduler.retire();
}

void StepLoop::step() {
  int most_rows = 0;
  for (Rank& rank : ranks_) {
    rank.step = &rank.scheduler.schedule();
    list_samples(rank.scheduler.scheduled(), rank.samples);
    most_rows = std::max(most_rows, rank.step->rows());
  }
  if (most_rows == 0) return;
  for (Rank& rank : ranks_) rank.step->most_rows = most_rows;
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.clear();
    message_.put(Order::kStep);
    put_step(*ranks_[rank].step, ranks_[rank].samples, message_);
    message_.send(*transport_, rank);
  }

  const Rank& front = ranks_.front();
  Buffer& logits = decoder_.forward(*front.step);
  backend_->sample(logits, front.samples, std::span(sampled_).first(front.samples.size()));
  deliver(front, sampled_,
          [&](int first, std::span<float> rows) { backend_->read(logits, first, rows); });

  for (int rank = 1; rank < ranks(); ++rank) {
    message_.receive(*transport_, rank);
    const std::span<const Token> tokens = message_.take_array<Token>();
    const std::span<const float> scores = message_.take_array<float>();
    deliver(ranks_[rank], tokens, [&](int first, std::span<float> rows) {
      std::copy_n(&scores[(first - tokens.size()) * vocab_size_], rows.size(), rows.begin());
    });
  }
}

void StepLoop::deliver(const Rank& rank, std::span<const Token> tokens,
                       FunctionRef<void(int, std::span<float>)> read_logits) const {
  const auto width = static_cast<size_t>(vocab_size_);
  int output = 0;
  for (const Scheduled& share : rank.scheduler.scheduled()) {
    Sequence& sequence = *share.sequence;
    if (sequence.scores()) {
      const std::span<float> rows =
          sequence.logits.subspan(sequence.computed * width, share.rows * width);
      read_logits(output, rows);
      if (sequence.computed + share.rows == sequence.length())
        sequence.finish_reason = FinishReason::kLength;
      if (!std::ranges::all_of(rows, [](float logit) { return std::isfinite(logit); }))
        fail_as_not_finite(sequence);
    } else if (share.outputs > 0) {
      append_token(sequence, tokens[output]);
    }
    sequence.computed += share.rows;
    output += share.outputs;
  }
}

std::vector<std::vector<int64_t>> StepLoop::expert_load() {
  std::vector<std::vector<int64_t>> load = decoder_.expert_load();
  for (int rank = 1; rank < ranks(); ++rank) {
    message_.clear();
    message_.put(Order::kExpertLoad);
    message_.send(*transport_, rank);
    message_.receive(*transport_, rank);
    for (std::vector<int64_t>& layer : load)
      std::ranges::transform(layer, message_.take_array<int64_t>(), layer.begin(), std::plus());
  }
  return load;
}

}  // namespace sluice
