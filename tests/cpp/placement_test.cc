// Placement files, and the balancer that makes them.

#include "sluice/placement.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <numeric>
#include <random>
#include <set>

#include "base/text.h"
#include "plan/balance.h"
#include "plan/placement_file.h"
#include "support/files.h"
#include "support/matchers.h"

namespace sluice {
namespace {

using ExpertCounts = std::vector<int64_t>;

ExpertCounts skewed_load(int experts, int skew, std::mt19937& random) {
  ExpertCounts load(experts);
  for (int64_t& count : load) count = static_cast<int64_t>(random() % 20) << random() % (skew + 1);
  return load;
}

int64_t peak_load(const Placement& placement, const ExpertCounts& load) {
  return std::ranges::max(rank_loads(placement, load));
}

TEST(Balancer, LoadsFollowTheCopyThatEachRankUses) {
  // Ranks 0 and 1 use their own copy of expert 0, and rank 2 uses rank 0's.
  const Placement placement = {{{0}, {0, 1}, {2}}};
  EXPECT_THAT(rank_loads(placement, ExpertCounts{100, 10, 1}), testing::ElementsAre(200, 130, 3));
}

TEST(Balancer, IsValidRepeatableAndNeverWorseThanContiguous) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const int experts = 1 + trial % 23;
    const int ranks = 1 + trial % 9;
    const int redundant = trial % 2 == 0 ? 0 : trial % 31;
    SCOPED_TRACE(concat("trial ", trial));
    const ExpertCounts load = skewed_load(experts, trial % 11, random);
    const Placement placement = balance_experts(load, ranks, redundant);

    ASSERT_EQ(placement.ranks(), ranks);
    std::set<int> placed;
    std::vector<int> sizes;
    for (const std::vector<int>& held : placement.experts_of_rank) {
      ASSERT_EQ(std::ranges::adjacent_find(held, std::greater_equal()), held.end());
      placed.insert(held.begin(), held.end());
      sizes.push_back(static_cast<int>(held.size()));
    }
    ASSERT_EQ(std::ssize(placed), experts);
    ASSERT_EQ(*placed.rbegin(), experts - 1);
    ASSERT_LE(std::reduce(sizes.begin(), sizes.end()), experts + redundant);
    ASSERT_LE(std::ranges::max(sizes) - std::ranges::min(sizes), 1);
    ASSERT_LE(peak_load(placement, load), peak_load(Placement::contiguous(experts, ranks), load));
    ASSERT_EQ(placement, balance_experts(load, ranks, redundant));
  }
}

TEST(Balancer, ComesWithinAPercentOfEvenAtARealSize) {
  std::mt19937 random(2);
  ExpertCounts load = skewed_load(256, 6, random);
  load[7] = std::reduce(load.begin(), load.end()) / 3;
  const int64_t mean = std::reduce(load.begin(), load.end());
  EXPECT_GT(peak_load(balance_experts(load, 8, 0), load), mean * 3 / 2);
  EXPECT_LT(peak_load(balance_experts(load, 8, 16), load), mean * 101 / 100);
}

TEST(Balancer, CopiesTheHotExpert) {
  const Placement placement = balance_experts(ExpertCounts{1, 100, 1}, 2, 1);
  EXPECT_THAT(placement.experts_of_rank, testing::Each(testing::Contains(1)));
}

class PlacementFile : public testing::Test {
 protected:
  std::vector<Placement> read(const std::string& text) {
    folder_.write("map.json", text);
    return read_placements(file_, {.layers = 2, .experts = 3, .ranks = 2});
  }

  void expect_refusal(const std::string& text, const char* cause) {
    EXPECT_THAT([&] { read(text); }, test::refuses<PlanError>(concat("map.json.*", cause).c_str()));
  }

  static std::string with_layers(const char* layers) {
    return concat(R"({"format": "sluice-expert-placement", "version": 1, "layers": )", layers, '}');
  }

  // An expert map whose first layer is sound.
  static std::string with_second_layer(const char* layer) {
    return concat(R"({"moe_layer_count": 2, "layer_list": [
        {"layer_id": 1, "device_count": 2, "device_list": [
            {"device_id": 1, "device_expert": [2, 1, 0]},
            {"device_id": 0, "device_expert": []}]}, )",
                  layer, "]}");
  }

  test::ScratchFolder folder_;
  std::filesystem::path file_ = folder_.path() / "map.json";
  std::vector<Placement> sample_ = {{{{0, 2}, {1, 2}}}, {{{}, {0, 1, 2}}}};
};

TEST_F(PlacementFile, ReadsWhatItWrites) { EXPECT_EQ(read(placements_json(sample_)), sample_); }

TEST_F(PlacementFile, ReadsItAsEditorsAndScriptsSaveIt) {
  const std::string text = with_layers("[[[2, 0.0], [1, 2, 2]],\r\n\t[[], [0, 1, 2]]]");
  EXPECT_EQ(read("\xEF\xBB\xBF" + text + "\r\n"), sample_);
}

TEST_F(PlacementFile, ReadsAnExpertMapByItsIds) {
  EXPECT_EQ(read(with_second_layer(R"({"layer_id": 0, "device_count": 2, "device_list": [
      {"device_id": 0, "device_expert": [2, 0]}, {"device_id": 1, "device_expert": [1, 2]}]})")),
            sample_);
}

TEST_F(PlacementFile, ErrorsNameTheFileAndTheField) {
  EXPECT_THAT([&] { read_placements(file_, {}); }, test::refuses<PlanError>("cannot read .*map"));
  expect_refusal("{", "is not valid JSON");
  expect_refusal("{}", "format is missing.*vllm-ascend");
  expect_refusal(R"({"format": "sluice-expert-placement", "version": 2})", "reads version 1");
  expect_refusal(with_layers("null"), "layers is missing");
  expect_refusal(with_layers("[[[0], [1, 2]]]"), "has 1 layers, but the model has 2");
  expect_refusal(with_layers("[[[0], [1], [2]], []]"),
                 R"(layers\[0\] has 3 ranks, but ep_size is 2)");
  expect_refusal(with_layers("[[[0], [1, 2]], [[0], 1]]"), R"(layers\[1\]\[1\] is not a list)");
  expect_refusal(with_layers("[[[0], [1, 2]], [[0], [2]]]"), R"(\[1\] puts expert 1 on no rank)");
  for (const char* id : {"3", "-1", "1.5", "\"1\"", "null", "1e30"}) {
    expect_refusal(with_layers(concat("[[[0], [1, 2, ", id, "]], []]").c_str()),
                   R"(layers\[0\]\[1\] holds .*numbers 0 to 2)");
  }
  expect_refusal(with_second_layer("7"), R"(layer_list\[1\] is not an object)");
  expect_refusal(with_second_layer(R"({"layer_id": 1})"), "repeats layer_id 1");
  expect_refusal(with_second_layer(R"({"layer_id": 2})"), "layer_id is 2; expected .* 0 to 1");
  expect_refusal(
      with_second_layer(R"({"layer_id": 0, "device_count": 4, "device_list": [{}, {}]})"),
      "device_count is 4; the list has 2");
  expect_refusal(with_second_layer(R"({"layer_id": 0, "device_list": [{}, {}]})"),
                 R"(layer_list\[1\].device_list\[0\].device_expert is missing)");
}

TEST_F(PlacementFile, IsWrittenFromTheLoad) {
  const Imbalance imbalance = write_placement(file_, {{1, 10, 1}, {4, 4, 0}}, 2, 1);
  EXPECT_DOUBLE_EQ(imbalance.before, (11 + 8) / 10.0);
  EXPECT_DOUBLE_EQ(imbalance.after, (6 + 4) / 10.0);
  EXPECT_EQ(read(folder_.read("map.json"))[0], (Placement{{{0, 1}, {1, 2}}}));
}

TEST_F(PlacementFile, IsNotWrittenFromABadLoad) {
  const auto expect = [&](const std::vector<ExpertCounts>& load, int ranks, const char* cause) {
    EXPECT_THAT([&] { write_placement(file_, load, ranks); }, test::refuses<PlanError>(cause));
  };
  expect({}, 2, "no experts");
  expect({{0, 0}}, 2, "all zeros");
  expect({{1, 2}, {1}}, 2, "1 experts in layer 1");
  expect({{1, -2}}, 2, "count of -2");
  expect({{1, INT64_MAX}}, 2, "sum at most");
  expect({{1, 2}}, 0, "ep_size is 0");
  EXPECT_TRUE(is_empty(folder_.path()));
}

TEST_F(PlacementFile, AFailedWriteLeavesTheOldFileAndNothingElse) {
  folder_.write("map.json", "old");
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tiny = {.rlim_cur = 10, .rlim_max = usual.rlim_max};
  const auto write_beyond_the_limit = [&] {
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &tiny);
    std::string message;
    try {
      write_placement(file_, {{1, 2}}, 2);
    } catch (const Error& error) {
      message = error.what();
    }
    setrlimit(RLIMIT_FSIZE, &usual);
    std::signal(SIGXFSZ, handler);
    return message;
  };
  EXPECT_THAT(write_beyond_the_limit(), testing::HasSubstr("map.json: File too large"));
  EXPECT_EQ(folder_.read("map.json"), "old");
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder_.path())), 1);
  EXPECT_THAT(
      [&] {
        write_placement(folder_.path(), {{1, 2}}, 2);
      },
      test::refuses<Error>("not a regular file"));
}

}  // namespace
}  // namespace sluice
