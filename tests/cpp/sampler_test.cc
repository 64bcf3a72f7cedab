// The sampler on distributions that can be worked out by hand.

#include <cmath>
#include <map>
#include <random>

#include "backend/reference/reference_backend.h"
#include "diagnostics/op_cases.h"
#include "support/kernel_sets.h"
#include "support/matchers.h"

namespace sluice {
namespace {

class Sampling : public test::KernelSetTest {
 protected:
  using Counts = std::map<Token, int>;

  static Token choose(const Backend& device, const std::vector<float>& logits,
                      const SamplingMetadata& request) {
    const auto cols = static_cast<int>(logits.size());
    const auto buffer = device.ops->make_buffer(BufferKind::kLogits, cols);
    buffer->write(cols, logits);
    Step step;
    step.add_logits_request(request);
    device.sampler->reserve(cols, 1);
    device.sampler->submit(*buffer, step);
    return device.sampler->collect().tokens.front();
  }

  // What evenly spread draws choose from the probabilities 0.1, 0.4, 0.2 and 0.3.
  static Counts tally(const SamplingMetadata& settings, int draws) {
    const auto device = backend();
    const std::vector<float> logits = {std::log(1.0F), std::log(4.0F), std::log(2.0F),
                                       std::log(3.0F)};
    Counts counts;
    for (int i = 0; i < draws; ++i) {
      SamplingMetadata request = settings;
      request.draw = (static_cast<float>(i) + 0.5F) / static_cast<float>(draws);
      ++counts[choose(device, logits, request)];
    }
    return counts;
  }

  static SamplingMetadata shaped(float temperature, int top_k = 0, float top_p = 1,
                                 float min_p = 0) {
    SamplingMetadata request;
    request.temperature = temperature;
    request.top_k = top_k;
    request.top_p = top_p;
    request.min_p = min_p;
    return request;
  }
};
SLUICE_ON_EACH_KERNEL_SET(Sampling);

TEST_P(Sampling, DrawsInProportion) {
  EXPECT_EQ(tally(shaped(1), 100), (Counts{{0, 10}, {1, 40}, {2, 20}, {3, 30}}));
  EXPECT_EQ(tally(shaped(0.5F), 30), (Counts{{0, 1}, {1, 16}, {2, 4}, {3, 9}}));
  EXPECT_EQ(tally(shaped(0), 10), (Counts{{1, 10}}));
}

TEST_P(Sampling, CutsByTopKThenTopPThenMinP) {
  EXPECT_EQ(tally(shaped(1, 2), 70), (Counts{{1, 40}, {3, 30}}));
  EXPECT_EQ(tally(shaped(1, 9), 10), tally(shaped(1), 10));
  EXPECT_EQ(tally(shaped(1, 0, 0.75F), 90), (Counts{{1, 40}, {2, 20}, {3, 30}}));
  EXPECT_EQ(tally(shaped(1, 3, 0.75F), 70), (Counts{{1, 40}, {3, 30}}));  // 7/9 is enough
  EXPECT_EQ(tally(shaped(1, 0, 1e-9F), 10), (Counts{{1, 10}}));
  EXPECT_EQ(tally(shaped(1, 0, 1, 0.6F), 70), (Counts{{1, 40}, {3, 30}}));
}

TEST_P(Sampling, BreaksTiesTowardsTheLowerId) {
  EXPECT_EQ(choose(backend(), {-3, -1, -1, -2}, shaped(0)), 1);
  SamplingMetadata request = shaped(1, 2);
  request.draw = 0.99F;
  EXPECT_EQ(choose(backend(), {0, 5, 5, 5, 5}, request), 2);
}

TEST_P(Sampling, NeverChoosesACutTokenAtEitherEndOfTheDraw) {
  for (SamplingMetadata request : {shaped(1, 1), shaped(1, 0, 0.5F), shaped(1, 0, 1, 0.5F)}) {
    for (const float draw : {0.0F, 1 - 0x1p-24F}) {
      request.draw = draw;
      EXPECT_EQ(choose(backend(), {0, 3, 0}, request), 1);
    }
  }
}

TEST_P(Sampling, PenalisesThePromptOnlyForRepetition) {
  const std::vector<Token> history = {0, 1, 1};
  const auto best_with = [&](const std::vector<float>& logits, float SamplingMetadata::*penalty) {
    SamplingMetadata request;
    request.history = history;
    request.prompt_length = 1;
    request.*penalty = 2;
    return choose(backend(), logits, request);
  };
  EXPECT_EQ(best_with({5, 5, 3}, &SamplingMetadata::repetition_penalty), 2);
  EXPECT_EQ(best_with({-2, -2, -3}, &SamplingMetadata::repetition_penalty), 2);
  EXPECT_EQ(best_with({0, 8, 3}, &SamplingMetadata::repetition_penalty), 1);  // once, not per use
  EXPECT_EQ(best_with({4, 5, 3}, &SamplingMetadata::presence_penalty), 0);
  EXPECT_EQ(best_with({4, 7, 3}, &SamplingMetadata::presence_penalty), 1);
  EXPECT_EQ(best_with({4, 7, 3}, &SamplingMetadata::frequency_penalty), 0);
}

TEST_P(Sampling, ThreadsThatShareARowChooseAsTheReferenceDoes) {
  const Backend reference = reference::make_backend(kOpCaseLimits);
  const Backend alone = backend(1);
  const Backend shared = backend(3);
  std::mt19937 random(0);
  for (int trial = 0; trial < 20; ++trial) {
    // Whole numbers, so that the best tie within blocks and across them.
    std::vector<float> logits(1 + random() % 20000);
    for (float& logit : logits) logit = std::round(std::normal_distribution<float>(0, 3)(random));
    for (SamplingMetadata request : {shaped(0), shaped(1), shaped(1, 20), shaped(1, 0, 0.5F)}) {
      request.draw = std::uniform_real_distribution<float>()(random);
      const Token expected = choose(reference, logits, request);
      EXPECT_EQ(choose(alone, logits, request), expected);
      EXPECT_EQ(choose(shared, logits, request), expected);
    }
  }
}

TEST_P(Sampling, GivesNoTokenForLogitsThatAreNotFinite) {
  for (const float poison : {NAN, INFINITY, -INFINITY}) {
    EXPECT_EQ(choose(backend(), {1, 2, poison}, shaped(0)), kNoToken);
    EXPECT_EQ(choose(backend(), {poison, 2, 1}, shaped(1, 2)), kNoToken);
  }
}

}  // namespace
}  // namespace sluice
