// The CPU's windowed delta rule, against the rule as it is written: one token at a time.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backend/cpu/kernels/kernels.h"
#include "spec/step.h"
#include "support/kernel_sets.h"
#include "support/matchers.h"

namespace sluice {
namespace {

// One key head, whose two value heads each have a whole strip and a part of one.
constexpr DeltaSpec kDeltaShape = {.key_heads = 1,
                                   .value_heads = 2,
                                   .key_dim = 22,
                                   .value_dim = 70,
                                   .conv_width = 1,
                                   .norm_eps = 1e-6F};
constexpr int kDeltaTokens = cpu::kDeltaBlockTokens + kDeltaWindowTokens + 3;

class DeltaRule : public test::KernelSetTest {
 protected:
  DeltaRule() {
    std::mt19937 generator(7);
    std::normal_distribution<float> normal;
    for (float& value : projected_) value = normal(generator);
  }

  float* row(int token) { return &projected_[size_t{1} * token * kDeltaShape.projected_width()]; }

  void set_gates(int token, float a, float b) {
    std::fill_n(row(token) + kDeltaShape.a_offset(), kDeltaShape.value_heads, a);
    std::fill_n(row(token) + kDeltaShape.b_offset(), kDeltaShape.value_heads, b);
  }

  // The outputs, from runs that end at each of `ends`.
  std::vector<float> outputs(const std::vector<int>& ends, bool in_stages = false) {
    const cpu::DeltaLayer layer = {kDeltaShape, ones_.data(), rates_.data(), no_bias_.data(),
                                   ones_.data()};
    std::vector<float> out(size_t{kDeltaTokens} * kDeltaShape.output_width());
    std::vector<float> state(kernels().delta_state_floats(kDeltaShape));
    std::vector<float> mixed(size_t{kDeltaTokens} * kernels().delta_channels(kDeltaShape));
    int first = 0;
    for (const int end : ends) {
      const cpu::DeltaRun run = {.layer = &layer,
                                 .tokens = end - first,
                                 .projected = row(first),
                                 .out = &out[size_t{1} * first * kDeltaShape.output_width()],
                                 .state = state.data(),
                                 .mixed = mixed.data()};
      in_stages ? run_stages(run) : kernels().gated_delta(run);
      first = end;
    }
    return out;
  }

  void expect_the_plain_rule() {
    const int width = kDeltaShape.value_dim;
    const std::vector<float> actual = outputs({kDeltaTokens});
    for (int head = 0; head < kDeltaShape.value_heads; ++head) {
      std::vector<Doubles> columns(width, Doubles(kDeltaShape.key_dim));
      for (int token = 0; token < kDeltaTokens; ++token) {
        const Doubles expected = plain_step(row(token), head, columns);
        const float* out = &actual[(size_t{1} * token * kDeltaShape.value_heads + head) * width];
        Doubles error = expected;
        for (int i = 0; i < width; ++i) error[i] -= out[i];
        ASSERT_LE(std::sqrt(dot(error, error) / dot(expected, expected)), 1e-4)
            << "token " << token << ", head " << head;
      }
    }
  }

 private:
  using Doubles = std::vector<double>;

  static void run_stages(const cpu::DeltaRun& run) {
    const int blocks = ceil_div(run.tokens, cpu::kDeltaBlockTokens);
    for (int block = blocks; block-- > 0;) kernels().delta_mix(run, block);
    for (int strip = kernels().delta_strips(kDeltaShape); strip-- > 0;)
      kernels().delta_recur(run, strip);
    for (int block = 0; block < blocks; ++block) kernels().delta_finish(run, block);
  }

  static double logistic(double x) { return 1 / (1 + std::exp(-x)); }

  static double dot(const Doubles& one, const Doubles& other) {
    return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
  }

  static Doubles activated(const float* values, int count) {
    Doubles result(values, values + count);
    for (double& value : result) value *= logistic(value);
    return result;
  }

  static Doubles divided(Doubles values, double divisor) {
    for (double& value : values) value /= divisor;
    return values;
  }

  Doubles plain_step(const float* in, int head, std::vector<Doubles>& columns) const {
    const DeltaSpec& spec = kDeltaShape;
    Doubles query = activated(in, spec.key_dim);
    query = divided(query, std::sqrt((dot(query, query) + 1e-6) * spec.key_dim));
    Doubles key = activated(in + spec.key_dim, spec.key_dim);
    key = divided(key, std::sqrt(dot(key, key) + 1e-6));
    const int offset = head * spec.value_dim;
    const Doubles value = activated(in + 2 * spec.key_dim + offset, spec.value_dim);
    const double step = std::log1p(std::exp(double{in[spec.a_offset() + head]}));
    const double decay = std::exp(rates_[head] * step);
    const double beta = logistic(in[spec.b_offset() + head]);

    Doubles out(spec.value_dim);
    for (int v = 0; v < spec.value_dim; ++v) {
      for (double& entry : columns[v]) entry *= decay;
      const double delta = beta * (value[v] - dot(columns[v], key));
      for (int k = 0; k < spec.key_dim; ++k) columns[v][k] += key[k] * delta;
      out[v] = dot(columns[v], query);
    }
    out = divided(out, std::sqrt(dot(out, out) / spec.value_dim + spec.norm_eps));
    const Doubles gate = activated(in + spec.z_offset() + offset, spec.value_dim);
    for (int v = 0; v < spec.value_dim; ++v) out[v] *= gate[v];
    return out;
  }

  std::vector<float> projected_ =
      std::vector<float>(size_t{kDeltaTokens} * kDeltaShape.projected_width());
  const std::vector<float> ones_ = std::vector<float>(kDeltaShape.conv_channels(), 1);
  const std::vector<float> rates_ = {-0.05F, -16};
  const std::vector<float> no_bias_ = {0, 0};
};
SLUICE_ON_EACH_KERNEL_SET(DeltaRule);

TEST_P(DeltaRule, MatchesThePlainRule) { expect_the_plain_rule(); }

TEST_P(DeltaRule, MatchesItWhereTheStateNeverFades) {
  for (int token = 0; token < kDeltaTokens; ++token) set_gates(token, -100, 100);
  expect_the_plain_rule();
}

TEST_P(DeltaRule, MatchesItWhereSomeTokensWipeTheState) {
  for (int token = 0; token < kDeltaTokens; token += 5) set_gates(token, 500, 0);
  expect_the_plain_rule();
}

TEST_P(DeltaRule, MatchesItWhereEachTokenOverwritesTheSameKey) {
  for (int token = 0; token < kDeltaTokens; ++token) {
    std::copy_n(row(0), 2 * kDeltaShape.key_dim, row(token));
    set_gates(token, -8, 8);
  }
  expect_the_plain_rule();
}

TEST_P(DeltaRule, GivesTheSameBitsWhereverRunsEndAndInStages) {
  const std::vector<float> whole = outputs({kDeltaTokens});
  for (const bool in_stages : {false, true}) {
    for (int first_end = 1; first_end <= kDeltaWindowTokens; ++first_end) {
      for (int length = 1; length <= kDeltaWindowTokens + 1; ++length) {
        const std::vector<int> ends = {first_end, first_end + length, kDeltaTokens};
        ASSERT_TRUE(test::same_bits(outputs(ends, in_stages), whole))
            << testing::PrintToString(ends) << (in_stages ? " in stages" : "");
      }
    }
  }
}

}  // namespace
}  // namespace sluice
