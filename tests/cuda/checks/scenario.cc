#include "checks/scenario.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/numbers.h"
#include "checkpoint/random_tensors.h"
#include "diagnostics/shapes.h"

namespace sluice::checks {
namespace {

// Sequence 0 is the long one. The others arrive in chunks.
struct Lengths {
  int sequences;
  int long_prompt;
  int longest_chunk;
  int output_stride;  // in a prompt, one row in so many gives logits
  int batched_steps;
};

constexpr int kChunkedSteps = 3;
constexpr int kLoneSteps = 200;

Lengths lengths_of(Size size) {
  return size == Size::kTiny ? Lengths{12, 200, 24, 1, 20} : Lengths{100, 4000, 40, 20, 8};
}

Limits limits_of(Size size) {
  const Lengths lengths = lengths_of(size);
  const int longest = lengths.long_prompt + kChunkedSteps + lengths.batched_steps + kLoneSteps;
  const int rows = std::max(lengths.long_prompt, lengths.sequences * lengths.longest_chunk);
  return {.max_model_len = longest,
          .max_sequences = lengths.sequences,
          .max_batched_tokens = rows,
          .max_outputs = rows / lengths.output_stride + lengths.sequences,
          .kv_pages = lengths.sequences * ceil_div(longest, kPageTokens),
          .state_slots = lengths.sequences};
}

constexpr const char* kTinyConfig = R"({
  "model_type": "qwen3_5_moe", "vocab_size": 500, "hidden_size": 192, "num_hidden_layers": 3,
  "layer_types": ["linear_attention", "full_attention", "linear_attention"],
  "mtp_num_hidden_layers": 1, "max_position_embeddings": 1024, "rope_theta": 1e4,
  "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
  "linear_num_key_heads": 1, "linear_num_value_heads": 2,
  "linear_key_head_dim": 64, "linear_value_head_dim": 48,
  "num_experts": 8, "num_experts_per_tok": 4,
  "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96})";

void redraw(Weight& weight, float deviation, float mean) {
  weight.source = random_weight(weight.name, weight.role, weight.rows, weight.cols, weight.stored,
                                deviation, mean)
                      .source;
}

double log_probability(std::span<const float> logits, Token token) {
  const float peak = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - peak);
  return logits[token] - peak - std::log(total);
}

}  // namespace

Checkpoint scenario_checkpoint(Size size) {
  Checkpoint checkpoint = size == Size::kTiny ? random_checkpoint(kTinyConfig)
                                              : shaped_checkpoint("qwen3.5-35b-a3b", 4);
  // The limits were set on logits of this size.
  checkpoint.spec.logit_scale = 2.5F;
  // As drawn, attention averages its values to almost nothing, and a fault in it would not show.
  for (LayerWeights& layer : checkpoint.weights.layers) {
    AttentionWeights& attention = layer.attention;
    if (!attention.out.present()) continue;
    redraw(attention.q_norm, 0.1F, 1.5F);
    redraw(attention.out, 1.5F / std::sqrt(static_cast<float>(attention.out.cols)), 0);
  }
  return checkpoint;
}

Scenario::Scenario(const Target& target, Checkpoint checkpoint, Size size,
                   const std::string& quantize, const std::string& expert_device)
    : size_(size), vocabulary_(checkpoint.spec.vocab_size) {
  const Limits limits = limits_of(size);
  EngineOptions options;
  options.quantize = quantize;
  options.expert_device = expert_device;
  options.max_model_len = limits.max_model_len;
  Plan plan = make_plan(checkpoint, with_host(target.device), options);
  plan.limits = limits;
  backend_ = make_backends(plan, target.make_backend);
  decoder_ = std::make_unique<Decoder>(backend_, checkpoint, plan);

  pages_.resize(limits.max_sequences);
  for (int page = limits.kv_pages; page-- > 0;) pages_[page % pages_.size()].push_back(page);
}

std::vector<Phase> Scenario::run() {
  lengths_.assign(pages_.size(), 0);
  std::vector<Phase> phases;
  phases.push_back(prefill());
  phases.push_back(chunked_prefill());
  phases.push_back(batched_decode());
  if (size_ == Size::kFull) phases.push_back(lone_decode());
  return phases;
}

void Scenario::step(const std::vector<Share>& shares, Phase& phase) {
  const auto token_at = [&](int sequence, int position) {
    return static_cast<Token>(mix_bits(mix_bits(sequence) + position) % vocabulary_);
  };
  Step step;
  for (const auto [sequence, rows] : shares) {
    const int begin = lengths_[sequence];
    const int end = lengths_[sequence] += rows;
    std::vector<Token> tokens;
    for (int position = begin; position < end; ++position) {
      if ((end - 1 - position) % lengths_of(size_).output_stride == 0) {
        step.output_rows.push_back(step.rows() + position - begin);
        phase.next_tokens.push_back(token_at(sequence, position + 1));
      }
      tokens.push_back(token_at(sequence, position));
    }
    step.add_sequence(tokens, begin, std::span(pages_[sequence]).first(ceil_div(end, kPageTokens)),
                      sequence, std::vector<StateWrite>{{end - 1, sequence}});
  }
  const size_t count = static_cast<size_t>(step.outputs()) * vocabulary_;
  phase.logits.resize(phase.logits.size() + count);
  decoder_->forward(step).read(0, std::span(phase.logits).last(count));
}

Phase Scenario::prefill() {
  Phase phase = {"prefill", {}, {}};
  step({{0, lengths_of(size_).long_prompt}}, phase);
  return phase;
}

// The long sequence decodes meanwhile.
Phase Scenario::chunked_prefill() {
  const Lengths lengths = lengths_of(size_);
  Phase phase = {"chunked prefill", {}, {}};
  uint64_t draws = 0;
  for (int i = 0; i < kChunkedSteps; ++i) {
    std::vector<Share> shares = {{0, 1}};
    for (int sequence = 1; sequence < lengths.sequences; ++sequence)
      shares.push_back({sequence, static_cast<int>(1 + mix_bits(draws++) % lengths.longest_chunk)});
    step(shares, phase);
  }
  return phase;
}

// Each size of batch comes back with other sequences in other rows, as a replayed graph must allow.
Phase Scenario::batched_decode() {
  const Lengths lengths = lengths_of(size_);
  const int sizes[] = {lengths.sequences, lengths.sequences - 1, lengths.sequences / 4, 1};
  Phase phase = {"batched decode", {}, {}};
  for (int i = 0; i < lengths.batched_steps; ++i) {
    std::vector<Share> shares(sizes[i % std::size(sizes)]);
    for (int row = 0; row < std::ssize(shares); ++row)
      shares[row] = {(row + 7 * i) % lengths.sequences, 1};
    step(shares, phase);
  }
  return phase;
}

Phase Scenario::lone_decode() {
  Phase phase = {"decode after the long prompt", {}, {}};
  for (int i = 0; i < kLoneSteps; ++i) step({{0, 1}}, phase);
  return phase;
}

Distance distance(const Phase& actual, const Phase& expected) {
  const size_t rows = expected.next_tokens.size();
  const size_t vocabulary = expected.logits.size() / rows;
  double squared_error = 0;
  double squared_size = 0;
  double agreements = 0;
  double logprob_error = 0;
  for (size_t row = 0; row < rows; ++row) {
    const auto ours = std::span(actual.logits).subspan(row * vocabulary, vocabulary);
    const auto theirs = std::span(expected.logits).subspan(row * vocabulary, vocabulary);
    for (size_t i = 0; i < vocabulary; ++i) {
      squared_error += (ours[i] - theirs[i]) * (ours[i] - theirs[i]);
      squared_size += theirs[i] * theirs[i];
    }
    agreements += std::ranges::max_element(ours) - ours.begin() ==
                  std::ranges::max_element(theirs) - theirs.begin();
    const Token next = expected.next_tokens[row];
    logprob_error += std::abs(log_probability(ours, next) - log_probability(theirs, next));
  }
  return {std::sqrt(squared_error / squared_size), agreements / rows, logprob_error / rows};
}

}  // namespace sluice::checks
