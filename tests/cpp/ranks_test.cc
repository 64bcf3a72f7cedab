// The whole tiny model over worker processes, against one rank.

#include <gmock/gmock.h>
#include <sched.h>

#include "backend/cpu/cpu_backend.h"
#include "base/host.h"
#include "base/text.h"
#include "executor/rank_group.h"
#include "support/files.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

struct Outcome {
  std::vector<std::vector<float>> logits;
  std::vector<std::vector<Token>> tokens;
  std::vector<std::vector<int64_t>> expert_load;  // which drafts change too

  bool operator==(const Outcome&) const = default;
};

EngineOptions options_for(int ranks, const std::string& quantize) {
  EngineOptions options;
  options.device = "cpu";
  options.threads = ranks == 2 ? 2 : 1;
  options.ep_size = ranks;
  options.quantize = quantize;
  options.num_speculative_tokens = 0;
  options.max_num_batched_tokens = 48;
  return options;
}

// Five sequences: some ranks have several, and with eight, some have none.
Outcome outcome_of(const EngineOptions& options) {
  Checkpoint checkpoint = random_checkpoint(test::tiny_config());
  RankGroup group(checkpoint, options);
  Plan plan = make_plan(checkpoint, group.device(), options);
  plan.speculation.adapts = false;
  EngineCore core(plan, group.load(std::move(checkpoint), options, plan, {}));

  Outcome outcome;
  outcome.logits.resize(2);
  std::vector<std::unique_ptr<Sequence>> sequences;
  for (const int length : {70, 1, 9}) {
    Request request = test::sampled_request(test::random_tokens(length, length), 12);
    request.params.frequency_penalty = length == 1 ? 0.5F : 0;
    sequences.push_back(core.factory.for_generation(std::move(request)));
  }
  sequences.push_back(core.factory.for_scoring(test::random_tokens(75), outcome.logits[0]));
  sequences.push_back(core.factory.for_scoring(test::random_tokens(3), outcome.logits[1]));
  for (const auto& sequence : sequences) core.scheduler.add(*sequence);
  for (; !core.scheduler.idle(); core.scheduler.free_finished()) core.iterate();
  for (const auto& sequence : sequences) {
    EXPECT_EQ(sequence->finish_reason, FinishReason::kLength);
    outcome.tokens.push_back(sequence->tokens);
  }
  outcome.expert_load = core.executor->expert_load();
  outcome.expert_load.pop_back();  // the last layer routes only the rows that end a chunk
  return outcome;
}

class OverRanks : public testing::TestWithParam<std::tuple<int, const char*>> {};

TEST_P(OverRanks, EveryPathModeAndLosslessWireGivesTheBitsOfOneRank) {
  const auto [ranks, quantize] = GetParam();
  const Outcome expected = outcome_of(options_for(1, quantize));
  EngineOptions options = options_for(ranks, quantize);
  for (const char* path : {"fused", "unfused"}) {
    for (const char* mode : {"auto", "normal", "low_latency"}) {
      for (const char* wire : {"bf16", "int8"}) {
        options.moe = path;
        options.dispatch_mode = mode;
        options.dispatch_dtype = wire;
        if (options.quantize == "none" && options.dispatch_dtype == "int8") continue;
        EXPECT_TRUE(outcome_of(options) == expected) << path << ' ' << mode << ' ' << wire;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    , OverRanks, testing::Combine(testing::Values(1, 2, 3, 4, 8), testing::Values("none", "w8a8")),
    [](const auto& test) { return concat(std::get<1>(test.param), '_', std::get<0>(test.param)); });

TEST(OverRanksWith, TensorParallelGroupsOfAnySizeGiveTheBitsOfOneRank) {
  for (const char* quantize : {"none", "w4a8"}) {
    const Outcome expected = outcome_of(options_for(1, quantize));
    for (const auto& [ranks, tp_size] : {std::pair(2, 2), {4, 2}, {3, 3}, {6, 3}, {5, 5}}) {
      EngineOptions options = options_for(ranks, quantize);
      options.tp_size = tp_size;
      options.moe = ranks % 2 == 0 ? "fused" : "unfused";
      EXPECT_TRUE(outcome_of(options) == expected) << quantize << ' ' << ranks << ' ' << tp_size;
    }
  }
}

TEST(OverRanksWith, TensorParallelismTheHeadDraftsTheSameTokens) {
  EngineOptions options = options_for(1, "w8a8");
  options.num_speculative_tokens = 2;
  const Outcome expected = outcome_of(options);
  EXPECT_NE(expected.expert_load, outcome_of(options_for(1, "w8a8")).expert_load);
  options.ep_size = options.tp_size = 3;
  EXPECT_TRUE(outcome_of(options) == expected);
}

TEST(Partitions, HoldEveryHeadOnceWithTheKvHeadThatItReads) {
  ModelSpec spec;
  for (const auto& [heads, kv_heads] : {std::pair(16, 2), {9, 3}, {32, 16}, {1, 1}}) {
    spec.attention.heads = heads;
    spec.attention.kv_heads = kv_heads;
    for (int tp_size = 1; tp_size <= 64; ++tp_size) {
      int next = 0;
      for (const Partition& part : partition_model(spec, tp_size)) {
        for (int head = 0; head < part.attention.heads; ++head, ++next) {
          EXPECT_EQ(part.query_heads.first + head, next);
          EXPECT_EQ(part.kv_heads.first + head / (part.attention.heads / part.attention.kv_heads),
                    next / (heads / kv_heads));
        }
      }
      EXPECT_EQ(next, heads);
    }
  }
}

TEST(NumaNodes, EachGetARankUnlessTheUserHasOtherRanksInMind) {
  const Checkpoint checkpoint = random_checkpoint(test::tiny_config());
  Device device = cpu::find_device();
  device.numa_nodes = 4;
  device.host_cpus = 64;
  const Plan plan = make_plan(checkpoint, device, {});
  EXPECT_EQ(std::tuple(plan.ranks, plan.tp_size, plan.threads), std::tuple(4, 4, 16));
  EXPECT_THAT(plan.reasons.at("device.ep_size"), testing::HasSubstr("4 NUMA nodes"));
  for (const auto option :
       {&EngineOptions::threads, &EngineOptions::ep_size, &EngineOptions::tp_size}) {
    EngineOptions options;
    options.*option = 1;
    EXPECT_EQ(make_plan(checkpoint, device, options).ranks, 1);
  }
}

TEST(OverRanksWith, ALossyWireChangesResultsButNotByTheNumberOfRanks) {
  const Outcome lossless = outcome_of(options_for(1, "none"));
  for (const char* wire : {"int8", "fp8", "mxfp8", "mxfp4"}) {
    EngineOptions one = options_for(1, "none");
    EngineOptions three = options_for(3, "none");
    one.dispatch_dtype = three.dispatch_dtype = wire;
    const Outcome lossy = outcome_of(one);
    EXPECT_TRUE(lossy.logits != lossless.logits) << wire;
    EXPECT_TRUE(outcome_of(three) == lossy) << wire;
  }
}

TEST(NumaNodes, AreSharedOutOnlyEvenly) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof(allowed), &allowed);
  if (!CPU_ISSET(0, &allowed) || !CPU_ISSET(1, &allowed)) GTEST_SKIP() << "needs CPUs 0 and 1";
  const test::ScratchFolder root;
  root.write("sys/devices/system/node/online", "0-1,3\n");
  root.write("sys/devices/system/node/node0/cpulist", "0,8000-8003\n");
  root.write("sys/devices/system/node/node1/cpulist", "\n");
  root.write("sys/devices/system/node/node3/cpulist", "1\n");
  using testing::ElementsAre;
  EXPECT_THAT(numa_cpus_of_rank(1, 2, root.path()), ElementsAre(1));
  EXPECT_THAT(numa_cpus_of_rank(1, 4, root.path()), ElementsAre(0));
  EXPECT_THAT(numa_cpus_of_rank(2, 4, root.path()), ElementsAre(1));
  EXPECT_THAT(numa_cpus_of_rank(1, 3, root.path()), ElementsAre());
  EXPECT_THAT(numa_cpus_of_rank(0, 1, root.path()), ElementsAre());

  const int before = usable_cpus(root.path());
  {
    const ScopedAffinity pinned({1});
    EXPECT_EQ(sched_getcpu(), 1);
  }
  EXPECT_EQ(usable_cpus(root.path()), before);
}

}  // namespace
}  // namespace sluice
