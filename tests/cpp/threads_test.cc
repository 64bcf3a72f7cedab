// The whole engine on three ranks that are threads, so that ThreadSanitizer sees all of it.

#include <gtest/gtest.h>

#include <thread>

#include "backend/cpu/cpu_backend.h"
#include "comm/shared_memory.h"
#include "engine/stream.h"
#include "executor/stall_watchdog.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

constexpr int kClients = 3;

// With a mask and a request that is cancelled, beside one that drafts.
std::vector<Token> run_client(EngineThread& thread, const Plan& plan, int client) {
  std::vector<std::shared_ptr<RequestState>> states;
  for (int index = 0; index < 3; ++index) {
    Request request = test::sampled_request(test::random_tokens(40 + 30 * index, client % 2), 12);
    request.params.logprobs = 1;
    request.guided = index == 1;
    states.push_back(
        std::make_shared<RequestState>(SequenceFactory(plan).for_generation(request), [] {}));
  }
  Stream stream(std::make_unique<Stream::Impl>(thread, states, plan));
  std::vector<Token> tokens;
  while (!stream.done()) {
    for (const Output& output : stream.next(std::chrono::seconds(1))) {
      if (output.index == 0) std::ranges::copy(output.tokens, std::back_inserter(tokens));
      if (output.index == 2) stream.cancel(2);
      if (output.wants_mask) stream.allow(output.index, std::vector<uint32_t>{0xF0});
    }
    EXPECT_EQ(thread.stats().failure, "");
  }
  return tokens;
}

std::vector<std::vector<Token>> serve_clients(int ranks, int tp_size = 1) {
  EngineOptions options = test::TinyModel::options();
  options.tp_size = tp_size;
  options.ep_size = ranks;
  options.threads = 2;
  options.max_num_seqs = 2;
  options.num_speculative_tokens = 2;
  const auto checkpoint = [] { return random_checkpoint(test::tiny_config()); };
  Plan plan = make_plan(checkpoint(), cpu::find_device(), options);
  plan.speculation.adapts = false;

  const auto group = make_thread_group(ranks);
  std::vector<std::jthread> workers;
  for (int rank = 1; rank < ranks; ++rank) {
    workers.emplace_back([&, transport = group[rank].get()] {
      ModelRunner runner(checkpoint(), plan, cpu::make_backend(plan, transport));
      run_steps(*transport, runner);
    });
  }
  Transport* const rank_0 = group.front().get();
  EngineCore core(plan, std::make_unique<Executor>(checkpoint(), plan,
                                                   cpu::make_backend(plan, rank_0), rank_0));
  std::vector<std::vector<Token>> replies(kClients);
  {
    const StallWatchdog watchdog(*rank_0, kLoadDeadlines);
    EngineThread thread(core, std::nullopt);
    std::vector<std::jthread> clients;
    clients.reserve(kClients);
    for (int client = 0; client < kClients; ++client)
      clients.emplace_back([&, client] { replies[client] = run_client(thread, plan, client); });
    EXPECT_FALSE(thread.expert_load().empty());
  }
  stop_workers(*rank_0);
  workers.clear();
  return replies;
}

TEST(Threads, ClientsOfThreeRanksGetWhatOneRankGives) {
  const auto replies = serve_clients(3);
  EXPECT_EQ(replies.front().size(), 12);
  EXPECT_EQ(replies, serve_clients(1));
  EXPECT_EQ(replies, serve_clients(2, 2));
}

}  // namespace
}  // namespace sluice
