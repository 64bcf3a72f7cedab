// The public C++ API.

#include "sluice/engine.h"

#include <thread>

#include "support/files.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

class EngineApi : public testing::Test {
 protected:
  EngineApi() { test::write_checkpoint(folder_, test::tiny_config(kContext)); }

  Engine load(const LoadProgress& progress = {}) const {
    EngineOptions options;
    options.device = "cpu";
    options.threads = 2;
    return Engine(folder_.path(), options, progress);
  }

  void write_generation_config(const std::string& json) const {
    folder_.write("generation_config.json", json);
  }

  static Request request(int prompt_length, int max_tokens = 12) {
    return test::sampled_request(test::random_tokens(prompt_length), max_tokens);
  }

  // The last finish reason of each request.
  static std::vector<FinishReason> drain(Stream& stream, size_t requests) {
    std::vector<FinishReason> reasons(requests);
    while (!stream.done()) {
      for (const Output& output : stream.next()) reasons[output.index] = output.finish_reason;
    }
    return reasons;
  }

  static constexpr int kContext = 1 << 18;  // no test lasts long enough to fill it

 private:
  test::ScratchFolder folder_;
};

TEST_F(EngineApi, GreedyTokensAreTheBestLogits) {
  Engine engine = load();
  Request greedy = request(5);
  greedy.params.temperature = 0;
  const Output output = engine.generate({greedy})[0];
  ASSERT_EQ(output.tokens.size(), 12U);
  EXPECT_EQ(output.finish_reason, FinishReason::kLength);

  for (std::vector<Token> tokens = greedy.prompt; const Token token : output.tokens) {
    const std::vector<float> logits = engine.logits(tokens);
    const auto last = std::span(logits).last(engine.vocab_size());
    EXPECT_EQ(std::ranges::max_element(last) - last.begin(), token);
    tokens.push_back(token);
  }
}

TEST_F(EngineApi, ASeedDoesNotTurnSamplingOn) {
  write_generation_config(R"({"do_sample": false})");
  Engine engine = load();
  Request seeded = request(5, 40);
  const std::vector<Token> sampled = engine.generate({seeded})[0].tokens;
  seeded.params.temperature = 0;
  const std::vector<Token> greedy = engine.generate({seeded})[0].tokens;
  EXPECT_NE(sampled, greedy);
  seeded.params.temperature.reset();
  EXPECT_EQ(engine.generate({seeded})[0].tokens, greedy);
}

TEST_F(EngineApi, ConcurrentCallersGetWhatTheyWouldAlone) {
  Engine engine = load();
  std::vector<std::vector<Token>> together(6);
  {
    std::vector<std::jthread> callers(together.size());
    for (int i = 0; i < 6; ++i) {
      callers[i] =
          std::jthread([&, i] { together[i] = engine.generate({request(i + 1)})[0].tokens; });
    }
  }
  for (int i = 0; i < 6; ++i) EXPECT_EQ(together[i], engine.generate({request(i + 1)})[0].tokens);
}

TEST_F(EngineApi, CancellingEndsOnlyThatRequest) {
  Engine engine = load();
  Stream stream = engine.submit({request(3, kContext), request(4)});
  stream.cancel(0);
  EXPECT_EQ(drain(stream, 2), (std::vector{FinishReason::kCancelled, FinishReason::kLength}));
  EXPECT_THAT([&] { stream.cancel(2); }, test::refuses<RequestError>("request 2 of 2"));
}

TEST_F(EngineApi, GivingUpOnLogitsLetsLaterRequestsRun) {
  Engine engine = load();
  const auto give_up_soon = [polls = 0]() mutable {
    if (++polls == 2) throw std::domain_error("enough");
  };
  EXPECT_THROW(engine.logits(std::vector<Token>(kContext), give_up_soon), std::domain_error);
  EXPECT_EQ(engine.generate({request(2)})[0].tokens.size(), 12U);
}

TEST_F(EngineApi, AStreamOutlivesItsEngine) {
  Stream stream = load().submit({request(3, kContext)});
  EXPECT_EQ(drain(stream, 1), std::vector{FinishReason::kCancelled});
}

TEST_F(EngineApi, ABadRequestIsNamedAndHarmsNothing) {
  Engine engine = load();
  const auto expect_refusal = [&](const std::vector<Token>& prompt, const char* cause) {
    const std::vector<Request> batch = {request(2), {prompt, {}}};
    EXPECT_THAT([&] { engine.generate(batch); }, test::refuses<RequestError>(cause));
  };
  expect_refusal({}, "request 1: the prompt is empty");
  expect_refusal({1, test::kTinyVocabulary}, "token id 131 at index 1");
  expect_refusal({-1}, "token id -1");
  expect_refusal(std::vector<Token>(kContext), "too long");
  EXPECT_EQ(engine.generate({request(2)})[0].tokens.size(), 12U);
}

TEST_F(EngineApi, ProgressRisesToTheTotalAndCanGiveUp) {
  std::vector<double> shares;
  load([&](int64_t done, int64_t total) { shares.push_back(static_cast<double>(done) / total); });
  ASSERT_GT(shares.size(), 3U);
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_EQ(shares.back(), 1);

  const auto give_up = [](int64_t done, int64_t) {
    if (done > 0) throw std::domain_error("enough");
  };
  EXPECT_THROW(load(give_up), std::domain_error);
}

}  // namespace
}  // namespace sluice
