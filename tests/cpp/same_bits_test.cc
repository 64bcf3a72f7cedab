// Same request, same bits.

#include <array>

#include "support/kernel_sets.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

using test::random_tokens;
using test::same_bits;
using test::sampled_request;
using test::TinyModel;

class SameBits : public test::KernelSetTest {
 protected:
  // Calls check(plan, the prompt's logits when it is alone in one step), in BF16 and in W8A8.
  template <typename Check>
  void in_each_format(Check check) const {
    for (const char* quantize : {"none", "w8a8"}) {
      SCOPED_TRACE(quantize);
      const Plan plan = TinyModel::plan(quantize);
      check(plan, TinyModel(plan, kernels()).logits(prompt_));
    }
  }

  const std::vector<Token> prompt_ = random_tokens(250);  // four pages, and two blocks of rows
};
SLUICE_ON_EACH_KERNEL_SET(SameBits);

TEST_P(SameBits, InAnyChunkingAndTokenByToken) {
  in_each_format([&](Plan plan, const std::vector<float>& alone) {
    for (const int chunk : {1, 2, 7, 64, 65}) {
      plan.limits.max_batched_tokens = plan.limits.max_outputs = chunk;
      EXPECT_TRUE(same_bits(TinyModel(plan, kernels()).logits(prompt_), alone)) << chunk;
    }
  });
}

TEST_P(SameBits, WithAnyThreadCount) {
  in_each_format([&](Plan plan, const std::vector<float>& alone) {
    for (const int threads : {2, 3, 7}) {
      plan.threads = threads;
      EXPECT_TRUE(same_bits(TinyModel(plan, kernels()).logits(prompt_), alone)) << threads;
    }
  });
}

TEST_P(SameBits, InAnyBatch) {
  in_each_format([&](Plan plan, const std::vector<float>& alone) {
    const Request request = sampled_request(random_tokens(9), 30);
    TinyModel solitary(plan, kernels());
    const Sequence& expected = solitary.generate(request);
    solitary.finish();

    plan.threads = 2;
    plan.limits.max_batched_tokens = plan.limits.max_outputs = 37;
    TinyModel model(plan, kernels());
    for (const int length : {1, 66, 3}) model.generate(sampled_request(random_tokens(length), 20));
    const Sequence& generated = model.generate(request);
    const Sequence& scored = model.score(prompt_);
    model.score(random_tokens(40));
    model.finish();
    EXPECT_TRUE(same_bits(scored.logits, alone));
    EXPECT_EQ(generated.tokens, expected.tokens);
  });
}

TEST_P(SameBits, InTheSlotAndPagesThatAnotherSequenceJustLeft) {
  in_each_format([&](Plan plan, const std::vector<float>& alone) {
    plan.limits.max_sequences = plan.limits.state_slots = 1;
    plan.limits.kv_pages = 4;
    TinyModel model(plan, kernels());
    // One token looks like a decode step, and two are shorter than the convolution.
    for (const int length : {1, 2, 250}) {
      model.generate(sampled_request(random_tokens(200, length), 3));
      const std::vector<float> logits = model.logits({prompt_.begin(), prompt_.begin() + length});
      EXPECT_TRUE(same_bits(logits, std::span(alone).first(length * test::kTinyVocabulary)));
    }
  });
}

TEST_P(SameBits, AfterPreemption) {
  in_each_format([&](Plan plan, const std::vector<float>& alone) {
    plan.limits.max_batched_tokens = plan.limits.max_outputs = 16;
    plan.limits.kv_pages = 5;
    TinyModel model(plan, kernels());
    // It needs its second page after the scored prompt has taken the other four.
    model.generate(sampled_request(random_tokens(51), 20));
    const Sequence& scored = model.score(prompt_);
    bool preempted = false;
    while (!scored.finished()) {
      const int before = scored.computed;
      model.step();
      preempted |= !scored.finished() && scored.computed < before;
    }
    EXPECT_TRUE(preempted);
    EXPECT_TRUE(same_bits(scored.logits, alone));
  });
}

TEST_P(SameBits, FromEveryKindOfSnapshot) {
  in_each_format([&](Plan plan, const std::vector<float>&) {
    const auto reply = [&](TinyModel& model, int length) -> const Sequence& {
      Request request = sampled_request({prompt_.begin(), prompt_.begin() + length}, 3);
      request.prompt.push_back(0);
      request.params.logprobs = 5;
      const Sequence& sequence = model.generate(request);
      model.finish();
      return sequence;
    };
    plan.limits.max_batched_tokens = plan.limits.max_outputs = 100;
    plan.limits.cache_lookahead = 0;  // nothing drafts here
    plan.speculation = {};
    TinyModel cached(plan, kernels());
    plan.limits.caches_prefixes = false;
    TinyModel cold(plan, kernels());
    // Within a page, at its end, and at the end of a step; branches, repeats and extensions.
    for (const auto& [length, resumed] : std::vector<std::pair<int, int>>{
             {200, 0}, {100, 0}, {100, 100}, {128, 100}, {129, 128}, {1, 0}, {2, 1}, {249, 200}}) {
      const Sequence& actual = reply(cached, length);
      EXPECT_EQ(actual.cached_tokens, resumed) << length;
      const auto bytes = [](const Sequence& of) {
        return std::as_bytes(std::span(of.output_logprobs.entries));
      };
      EXPECT_TRUE(std::ranges::equal(bytes(actual), bytes(reply(cold, length)))) << length;
    }
  });
}

TEST_P(SameBits, SampledTokensSurvivePreemption) {
  const auto tokens_with = [&](int pages) {
    Plan plan = TinyModel::plan();
    plan.limits.kv_pages = pages;
    TinyModel model(plan, kernels());
    const std::array sequences = {&model.generate(sampled_request(random_tokens(50), 30)),
                                  &model.generate(sampled_request(random_tokens(40), 30))};
    model.finish();
    return std::array{sequences[0]->tokens, sequences[1]->tokens};
  };
  EXPECT_EQ(tokens_with(2), tokens_with(4));  // both start on one page and end on two
}

}  // namespace
}  // namespace sluice
