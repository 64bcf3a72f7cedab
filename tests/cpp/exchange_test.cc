// The exchange between ranks that are threads, with experts simple enough to check by hand, on
// links that stall at random. It is also built on its own, under ThreadSanitizer.

#include "moe/exchange.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "comm/messages.h"
#include "comm/shared_memory.h"
#include "sluice/error.h"

namespace sluice {
namespace {

using namespace std::chrono_literals;

constexpr int kWideRow = 4000;  // so that a few hundred rows overflow the queues

class StallingLink : public Transport {
 public:
  StallingLink(Transport& link, unsigned seed) : link_(link), random_(seed) {}

  int rank() const override { return link_.rank(); }
  int size() const override { return link_.size(); }
  std::byte* reserve(int peer, Channel channel) override { return link_.reserve(peer, channel); }
  void send(int peer, Channel channel, size_t bytes) override {
    stall();
    link_.send(peer, channel, bytes);
  }
  std::span<const std::byte> peek(int peer, Channel channel) override {
    return link_.peek(peer, channel);
  }
  void release(int peer, Channel channel) override {
    stall();
    link_.release(peer, channel);
  }
  void wait_until(FunctionRef<bool()> done) override { link_.wait_until(done); }
  void fail(std::string_view reason) noexcept override { link_.fail(reason); }

 private:
  void stall() {
    if (random_() % 16 == 0) std::this_thread::sleep_for(random_() % 1500 * 1us);
  }

  Transport& link_;
  std::minstd_rand random_;
};

// Expert e adds e + 1 to the first and last of a row's 16-bit numbers.
class AddingExperts final : public ExpertWorker {
 public:
  explicit AddingExperts(const ExchangeShape& shape)
      : cols_(shape.hidden_size), ends_(shape.max_inputs()) {}

  int max_batch_rows() const override { return 24; }
  int batches_at_once() const override { return 2; }

  void accept(int first_input, int count, const std::byte* rows, size_t stride) const override {
    for (int row = 0; row < count; ++row) {
      auto& [first, last] = ends_.at(first_input + row);
      std::memcpy(&first, rows + row * stride, 2);
      std::memcpy(&last, rows + row * stride + 2 * (cols_ - 1), 2);
    }
  }

  void compute(std::span<ExpertBatch> batches) const override {
    for (const ExpertBatch& batch : batches) {
      EXPECT_LE(batch.rows.size(), max_batch_rows());
      used.insert(batch.expert);
      for (const ExpertRow& row : batch.rows) {
        row.result[0] = ends_[row.input].first + batch.expert + 1;
        row.result[cols_ - 1] = ends_[row.input].second + batch.expert + 1;
      }
    }
  }

  mutable std::set<int> used;

 private:
  size_t cols_;
  mutable std::vector<std::pair<uint16_t, uint16_t>> ends_;
};

struct Scenario {
  ExchangeShape shape;
  Placement placement;
  bool fused = true;
  int token_limit = 0;
  int choices = 0;  // tokens choose among this many of the first experts
  unsigned seed = 0;
};

void check_one_call(const Scenario& scenario, Exchange& exchange, ExchangeLog& log,
                    DispatchMode mode, std::minstd_rand& random) {
  const ExchangeShape& shape = scenario.shape;
  const int rank = exchange.rank();
  const size_t cols = shape.hidden_size;
  const size_t active_experts = shape.moe.active_experts();
  const std::vector<int> owners = scenario.placement.owners_seen_from(rank, shape.moe.experts);
  const int tokens =
      random() % 4 == 0 ? 0 : static_cast<int>(random() % (scenario.token_limit + 1));

  const size_t stride = wire_row_bytes(shape.wire, shape.hidden_size) / 2;
  std::vector<uint16_t> rows(tokens * stride);
  std::vector<int32_t> experts;
  std::vector<int> order(scenario.choices);
  std::iota(order.begin(), order.end(), 0);
  int64_t crossings = 0;
  for (int token = 0; token < tokens; ++token) {
    rows[token * stride] = random() % 30000;
    rows[token * stride + cols - 1] = random() % 30000;
    std::ranges::shuffle(order, random);
    std::set<int> destinations = {rank};
    for (int k = 0; k < shape.moe.top_k; ++k) {
      experts.push_back(random() % 9 == 0 ? -1 : order[k]);
      if (experts.back() >= 0) destinations.insert(owners[experts.back()]);
    }
    experts.push_back(shape.moe.experts);
    crossings += std::ssize(destinations) - 1;
  }

  const AddingExperts worker(shape);
  const auto* wire = reinterpret_cast<const std::byte*>(rows.data());
  worker.accept(0, tokens, wire, 2 * stride);
  std::vector<uint16_t> results(tokens * active_experts * cols, 0xFFFF);
  log = {};
  exchange.run(
      {worker, owners, mode, tokens, scenario.token_limit, experts.data(), wire, results.data()});

  EXPECT_EQ(log.dispatched_rows, crossings);
  EXPECT_EQ(log.dispatched_bytes, crossings * 2 * stride);
  for (const int expert : worker.used)
    EXPECT_TRUE(expert == shape.moe.experts || owners[expert] == rank);
  int wrong = 0;
  for (size_t pair = 0; pair < experts.size(); ++pair) {
    for (const size_t col : {size_t{0}, cols - 1}) {
      const int expected =
          experts[pair] < 0 ? 0 : rows[pair / active_experts * stride + col] + experts[pair] + 1;
      wrong += results[pair * cols + col] != expected ? 1 : 0;
    }
  }
  EXPECT_EQ(wrong, 0) << "on rank " << rank;
}

void on_every_rank(int ranks, FunctionRef<void(Transport&)> work) {
  const auto group = make_thread_group(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (const auto& link : group) threads.emplace_back([&] { work(*link); });
}

void check_scenario(const Scenario& scenario) {
  on_every_rank(scenario.shape.ranks, [&](Transport& link) {
    StallingLink stalling(link, scenario.seed + link.rank() + 1);
    std::minstd_rand random(scenario.seed * 100 + link.rank() + 1);
    ExchangeLog log;
    Exchange exchange(scenario.shape, &stalling, scenario.fused, log);
    for (int call = 0; call < 4; ++call) {
      const DispatchMode mode = call % 2 == 0 ? DispatchMode::kNormal : DispatchMode::kLowLatency;
      check_one_call(scenario, exchange, log, mode, random);
    }
  });
}

ExchangeShape shape_with(int ranks, int experts, int hidden_size, int max_tokens) {
  return {{.experts = experts, .top_k = 3, .width = 1, .shared_width = 1},
          hidden_size,
          max_tokens,
          ranks};
}

TEST(Exchange, EveryPairGetsItsResultAndEachTokenCrossesOncePerRank) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const int ranks = std::array{1, 2, 3, 8}[seed % 4];
    const int experts = seed % 3 == 0 ? 5 : 23;
    Placement placement = Placement::contiguous(experts, ranks);
    if (seed % 5 == 0 && ranks > 1) placement.experts_of_rank.back().push_back(0);
    check_scenario(
        {shape_with(ranks, experts, 37, 40), placement, seed / 4 % 2 == 0, 40, experts, seed});
  }
}

TEST(Exchange, FullQueuesOnlySlowItDown) {
  for (const bool fused : {true, false})
    check_scenario(
        {shape_with(3, 12, kWideRow, 300), Placement::contiguous(12, 3), fused, 300, 4, 5});
}

TEST(Exchange, LargeBatchesTakeSeveralRounds) {
  const ExchangeShape shape = shape_with(8, 32, 37, 1000);
  ASSERT_LT(3 * shape.round_tokens(), shape.max_tokens);
  for (const bool fused : {true, false})
    check_scenario({shape, Placement::contiguous(32, 8), fused, 1000, 4, 6});
}

TEST(Ranks, ControlMessagesOfAnySizeArriveWhole) {
  std::vector<int32_t> numbers(3 * kMessageBytes + 1);
  std::iota(numbers.begin(), numbers.end(), 0);
  on_every_rank(2, [&](Transport& link) {
    Message message;
    if (link.rank() == 0) {
      message.send(link, 1);
      message.put(std::string("odd"));
      message.put_array(std::span(numbers));
      return message.send(link, 1);
    }
    message.receive(link, 0);
    message.receive(link, 0);
    std::string text;
    message.take(text);
    EXPECT_EQ(text, "odd");
    EXPECT_TRUE(std::ranges::equal(message.take_array<int32_t>(), numbers));
  });
}

TEST(Ranks, OneRanksFailureWakesTheOthers) {
  on_every_rank(3, [](Transport& link) {
    if (link.rank() == 2) {
      std::this_thread::sleep_for(20ms);
      return link.fail("its disk is full");
    }
    EXPECT_THAT([&] { link.wait_until([] { return false; }); },
                testing::ThrowsMessage<DeviceError>("rank 2 failed: its disk is full"));
  });
}

TEST(Ranks, JoiningNamesWhatIsWrong) {
  const std::string name = "test-" + std::to_string(std::random_device()());
  const auto joining = [&](int rank, int size, std::chrono::milliseconds timeout) {
    return std::async(std::launch::async, join_shared_memory, name, rank, size, timeout);
  };
  const auto says = [](const char* cause) {
    return testing::ThrowsMessage<DeviceError>(testing::HasSubstr(cause));
  };
  EXPECT_THAT([&] { joining(0, 3, 50ms).get(); }, says("rank 1, 2 did not join"));
  EXPECT_THAT([&] { joining(1, 3, 50ms).get(); }, says("rank 0 did not join"));
  const auto guest = joining(1, 3, 10s).share();
  EXPECT_THAT([&] { joining(0, 2, 10s).get(); }, says("rank 1 expects 3 ranks"));
  EXPECT_THAT([&] { guest.get(); }, says("did not form"));
}

}  // namespace
}  // namespace sluice
