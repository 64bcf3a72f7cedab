// What a server asks of the engine: logprobs, steering, thinking, a bounded queue and ranks.

#include <signal.h>

#include <cmath>
#include <fstream>
#include <numeric>

#include "sluice/engine.h"
#include "support/files.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

using test::random_tokens;
using test::sampled_request;

constexpr Token kOpen = 7;
constexpr Token kClose = 8;

class Serving : public testing::TestWithParam<int> {
 protected:
  Serving() {
    test::write_checkpoint(folder_, test::tiny_config(kEndless));
    options_.device = "cpu";
    options_.threads = 1;
    options_.ep_size = GetParam();
  }

  Engine load() const { return Engine(folder_.path(), options_); }

  // With two ranks, the second copy runs on the worker.
  static Output run_twice(Engine& engine, const Request& request) {
    const std::vector<Output> outputs = engine.generate({request, request});
    EXPECT_EQ(outputs[0].tokens, outputs[1].tokens);
    return outputs[1];
  }

  // Allows only `token` whenever a mask is wanted.
  static std::vector<Token> run_guided(Engine& engine, Request request, Token token) {
    request.guided = true;
    std::vector<uint32_t> mask(token / 32 + 1);
    mask.back() = 1U << token % 32;
    std::vector<std::vector<Token>> tokens(2);
    for (Stream stream = engine.submit({request, request}); !stream.done();) {
      for (const Output& output : stream.next()) {
        std::ranges::copy(output.tokens, std::back_inserter(tokens[output.index]));
        if (output.wants_mask) stream.allow(output.index, mask);
      }
    }
    EXPECT_EQ(tokens[0], tokens[1]);
    return tokens[1];
  }

  static constexpr int kEndless = 1 << 18;
  EngineOptions options_;

 private:
  test::ScratchFolder folder_;
};
INSTANTIATE_TEST_SUITE_P(Ranks, Serving, testing::Values(1, 2));

void expect_logprobs(const Logprobs& actual, std::span<const float> logits, Token token,
                     size_t alternatives) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  std::vector<Token> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, std::greater(), [&](Token of) { return logits[of]; });
  EXPECT_NEAR(actual.logprob, logits[token] - std::log(total), 1e-5);
  ASSERT_EQ(actual.top.size(), alternatives);
  for (size_t i = 0; i < alternatives; ++i) {
    EXPECT_EQ(actual.top[i].token, ranked[i]);
    EXPECT_NEAR(actual.top[i].logprob, logits[ranked[i]] - std::log(total), 1e-5);
  }
}

TEST_P(Serving, ALargeBatchKeepsNoOtherWaiting) {
  options_.max_num_seqs = 2;
  Engine engine = load();
  const Request small = sampled_request(random_tokens(9), 5);
  const std::vector<Token> alone = engine.generate({small})[0].tokens;
  Request endless = sampled_request(random_tokens(20), kEndless);
  endless.params.ignore_eos = true;
  Stream large = engine.submit(std::vector(12, endless));
  while (engine.stats().running < 2 * GetParam()) large.next();

  for (const Output& output : engine.generate({small, small, small})) {
    EXPECT_EQ(output.tokens, alone);
    EXPECT_GT(output.queue_seconds, 0);
  }
  const EngineStats stats = engine.stats();
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_EQ(stats.running + stats.waiting, 12);
}

TEST_P(Serving, LogprobsAreOfTheRawLogitsEvenIfThePromptIsCached) {
  options_.max_num_batched_tokens = 16;
  Engine engine = load();
  Request request = sampled_request(random_tokens(70), 6);
  request.params.presence_penalty = 1;
  request.params.logit_bias = {{3, 2.0F}};
  engine.generate({request});
  request.params.logprobs = 3;
  request.params.prompt_logprobs = 0;
  const Output output = run_twice(engine, request);

  std::vector<Token> all = request.prompt;
  std::ranges::copy(output.tokens, std::back_inserter(all));
  const std::vector<float> logits = engine.logits(all);
  ASSERT_EQ(output.prompt_logprobs.size(), 69U);
  ASSERT_EQ(output.logprobs.size(), 6U);
  for (size_t row = 0; row + 1 < all.size(); ++row) {
    expect_logprobs(row < 69 ? output.prompt_logprobs[row] : output.logprobs[row - 69],
                    std::span(logits).subspan(row * test::kTinyVocabulary, test::kTinyVocabulary),
                    all[row + 1], row < 69 ? 0 : 3);
  }
}

TEST_P(Serving, APromptCanBeScoredWithNoOutput) {
  Engine engine = load();
  for (const int length : {1, 3}) {
    Request request = sampled_request(random_tokens(length), 0);
    request.params.prompt_logprobs = 1;
    const Output output = run_twice(engine, request);
    EXPECT_EQ(output.finish_reason, FinishReason::kLength);
    EXPECT_TRUE(output.tokens.empty());
    EXPECT_EQ(std::ssize(output.prompt_logprobs), length - 1);
  }
}

TEST_P(Serving, TheBudgetClosesThinkingOnceAndTheModelReadsTheCloser) {
  Engine engine = load();
  Request request = sampled_request(random_tokens(5), 12);
  request.params.logit_bias = {{kClose, -100.0F}};
  request.thinking = {kOpen, kClose, true, 4};
  const std::vector<Token> tokens = run_twice(engine, request).tokens;
  EXPECT_EQ(tokens[4], kClose);

  request.thinking.reset();
  request.prompt.insert(request.prompt.end(), tokens.begin(), tokens.begin() + 5);
  request.params.max_tokens = 7;
  EXPECT_EQ(run_twice(engine, request).tokens, std::vector(tokens.begin() + 5, tokens.end()));
}

TEST_P(Serving, TheBudgetClosesThinkingAsTheTemplateDoes) {
  Engine engine = load();
  Request request = sampled_request(random_tokens(5), 7);
  request.params.logit_bias = {{20, 100.0F}};
  request.thinking = {kOpen, kClose, true, 2, {11, 12}};
  EXPECT_EQ(run_twice(engine, request).tokens,
            (std::vector<Token>{20, 20, 11, 12, kClose, 20, 20}));
  request.thinking->budget = 0;
  EXPECT_EQ(run_guided(engine, request, 0), (std::vector<Token>{11, 12, kClose, 0, 0, 0, 0}));
  request.thinking->before_end = {test::kTinyVocabulary};
  EXPECT_THAT([&] { engine.generate({request}); }, test::refuses<RequestError>("before_end"));
}

TEST_P(Serving, TheBudgetLeavesThinkingThatEndsByItself) {
  Engine engine = load();
  Request request = sampled_request(random_tokens(5), 12);
  const std::vector<Token> free = run_twice(engine, request).tokens;
  request.thinking = {free[0], free[3], false, 8};
  EXPECT_EQ(run_twice(engine, request).tokens, free);
  request.thinking->budget = 1;
  EXPECT_EQ(run_twice(engine, request).tokens[2], free[3]);
}

TEST_P(Serving, MasksBindOnlyTheAnswer) {
  Engine engine = load();
  Request request = sampled_request(random_tokens(5), 5);
  request.params.logit_bias = {{20, 100.0F}};
  EXPECT_EQ(run_guided(engine, request, 130), std::vector<Token>(5, 130));
  request.thinking = {kOpen, kClose, true, 2};
  EXPECT_EQ(run_guided(engine, request, 0), (std::vector<Token>{20, 20, kClose, 0, 0}));
  request.params.stop_token_ids = {20};
  EXPECT_EQ(run_guided(engine, request, 0), (std::vector<Token>{kClose, 0, 0, 0, 0}));
}

TEST_P(Serving, AllowAnyRunsUnguidedUpToATrigger) {
  Engine engine = load();
  Request request = sampled_request(random_tokens(5), 40);
  const std::vector<Token> free = run_twice(engine, request).tokens;
  const auto trigger = std::ranges::find(free, free[10]);
  std::vector<Token> expected(free.begin(), trigger + 1);
  expected.resize(free.size(), 1);

  request.guided = true;
  request.grammar_triggers = {*trigger};
  std::vector<Token> tokens;
  size_t asked = 0;
  for (Stream stream = engine.submit({request}); !stream.done();) {
    for (const Output& output : stream.next()) {
      std::ranges::copy(output.tokens, std::back_inserter(tokens));
      if (!output.wants_mask) continue;
      asked++ == 0 ? stream.allow_any(0) : stream.allow(0, std::vector<uint32_t>{2});
    }
  }
  EXPECT_EQ(tokens, expected);
  EXPECT_EQ(asked, static_cast<size_t>(free.end() - trigger));
}

TEST_P(Serving, ARequestThatAwaitsItsMaskStallsNoOther) {
  Engine engine = load();
  Request guided = sampled_request(random_tokens(5), 5);
  guided.guided = true;
  Stream stream = engine.submit({guided});
  EXPECT_TRUE(stream.next().at(0).wants_mask);
  EXPECT_THAT(
      [&] {
        stream.allow(0, std::vector<uint32_t>{0, 0, 0, 0, 8});
      },
      test::refuses<RequestError>("allows no token"));
  stream.allow(0, std::vector<uint32_t>{2});
  EXPECT_EQ(stream.next().at(0).tokens, std::vector<Token>{1});
  EXPECT_EQ(run_twice(engine, sampled_request(random_tokens(9), 30)).tokens.size(), 30U);
  stream.cancel(0);
  EXPECT_EQ(stream.next().at(0).finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(engine.stats().used_pages + engine.stats().used_slots, 0);
}

TEST_P(Serving, TheQueueIsBounded) {
  options_.max_num_seqs = 1;
  options_.max_queued_requests = 2;
  Engine engine = load();
  const Request endless = sampled_request(random_tokens(5), kEndless);
  Stream stream = engine.submit(std::vector(GetParam() + 2, endless));
  EXPECT_THROW(engine.submit({endless}), QueueFullError);
  stream.cancel(GetParam() + 1);
  for (bool ended = false; !ended;) {
    for (const Output& output : stream.next()) ended |= output.finish_reason != FinishReason::kNone;
  }
  EXPECT_NO_THROW(engine.submit({endless}));
}

Request salted_request(uint64_t salt) {
  Request request = sampled_request(random_tokens(150), 4);
  request.cache_salt = salt;
  return request;
}

TEST_P(Serving, OnlyEqualSaltsShareAPrefix) {
  Engine engine = load();
  std::vector<int> cached;
  std::vector<int> matched;
  for (const uint64_t salt : {1, 1, 2, 0, 2}) {
    const Output output = engine.generate({salted_request(salt)})[0];
    cached.push_back(output.cached_tokens);
    matched.push_back(output.matched_tokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 149, 0, 0, 149}));
  EXPECT_EQ(matched, (std::vector{0, 150, 0, 0, 150}));
}

TEST_P(Serving, RequestsThatArriveTogetherShareOnlyWithinTheirSalt) {
  Engine engine = load();
  const std::vector<Output> outputs =
      engine.generate({salted_request(1), salted_request(2), salted_request(3), salted_request(1)});
  for (const int index : {0, 1, 2}) EXPECT_EQ(outputs[index].cached_tokens, 0);
  // On several ranks, the twins may be given to different ones.
  if (GetParam() == 1) {
    EXPECT_EQ(outputs[3].cached_tokens, 149);
  }
  for (const Output& output : outputs) EXPECT_EQ(output.tokens, outputs[0].tokens);
}

TEST(ServingADenseModel, OnlyEqualSaltsShareAPrefix) {
  const test::ScratchFolder folder;
  test::write_checkpoint(folder, R"({"model_type": "qwen3", "hidden_size": 32, "head_dim": 16,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
    "intermediate_size": 48, "vocab_size": 131, "max_position_embeddings": 256})");
  Engine engine(folder.path());
  std::vector<int> cached;
  for (const uint64_t salt : {1, 1, 2})
    cached.push_back(engine.generate({salted_request(salt)})[0].cached_tokens);
  EXPECT_EQ(cached, (std::vector{0, 149, 0}));
}

TEST_P(Serving, NoTokensAtAllOnlyCachesThePrompt) {
  Engine engine = load();
  Request request = sampled_request(random_tokens(100), 0);
  const Output output = engine.generate({request})[0];
  EXPECT_EQ(output.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(output.tokens.empty());
  request.params.max_tokens = 1;
  EXPECT_EQ(engine.generate({request})[0].cached_tokens, 99);
  request.prompt.resize(120, 1);
  EXPECT_EQ(engine.generate({request})[0].cached_tokens, 100);
}

void kill_child_processes() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream children(thread.path() / "children");
    for (pid_t child = 0; children >> child;) kill(child, SIGKILL);
  }
}

TEST(ServingOnTwoRanks, ALostRankCostsOnlyTime) {
  const test::ScratchFolder folder;
  test::write_checkpoint(folder, test::tiny_config());
  EngineOptions options;
  options.tp_size = 2;
  Engine engine(folder.path(), options);
  const Request request = sampled_request({1, 2}, 40);
  const std::vector<Token> expected = engine.generate({request})[0].tokens;
  kill_child_processes();
  EXPECT_EQ(engine.generate({request})[0].tokens, expected);
  EXPECT_EQ(engine.stats().rank_restarts, 1);
  EXPECT_EQ(engine.stats().failure, "");
}

TEST_P(Serving, EachConversationReturnsToTheRankThatHoldsIt) {
  Engine engine = load();
  std::vector<Request> turns = {sampled_request(random_tokens(100), 5),
                                sampled_request(random_tokens(90), 5)};
  const std::vector<Output> replies = engine.generate(turns);
  for (const int i : {0, 1})
    std::ranges::copy(replies[i].tokens, std::back_inserter(turns[i].prompt));
  const Output second = engine.generate({turns[1]})[0];
  EXPECT_EQ(second.cached_tokens, 94);
  EXPECT_EQ(engine.generate({turns[0]})[0].cached_tokens, 104);

  options_.enable_prefix_caching = false;
  Engine cold = load();
  cold.generate({turns[1]});
  const Output expected = cold.generate({turns[1]})[0];
  EXPECT_EQ(expected.cached_tokens, 0);
  EXPECT_EQ(second.tokens, expected.tokens);
}

}  // namespace
}  // namespace sluice
