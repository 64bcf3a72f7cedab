// The planner, for made-up machines and the real sizes of Qwen3.5-35B-A3B.

#include "plan/plan.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/devices.h"
#include "base/numbers.h"
#include "diagnostics/shapes.h"
#include "plan/placement_file.h"
#include "sluice/error.h"
#include "support/files.h"
#include "support/matchers.h"

namespace sluice {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

class Planner : public testing::Test {
 protected:
  Planner() {
    options_.num_speculative_tokens = 0;
    options_.expert_device = "same";
    options_.expert_memory = "all";
  }

  Plan plan_with(int64_t available_bytes) {
    device_.available_bytes = available_bytes;
    return make_plan(checkpoint_, device_, options_);
  }

  void expect_refusal(int64_t available_bytes, const char* cause) {
    EXPECT_THAT([&] { plan_with(available_bytes); }, test::refuses<PlanError>(cause));
  }

  int panel_width() const { return cpu::isa_named(device_.isa).kernels->panel_width; }

  Checkpoint checkpoint_ = shaped_checkpoint("qwen3.5-35b-a3b", 4);  // 8.2 GiB in BF16
  Device device_ = cpu::find_device();
  EngineOptions options_;
};

TEST_F(Planner, SizesTheCachesFromTheShapes) {
  options_.max_num_seqs = 2;
  options_.max_model_len = 1000;
  const Plan plan = plan_with(64 * kGiB);
  EXPECT_EQ(plan.limits.kv_pages, 2 * 16);
  // One attention layer: keys and values of two heads of 256, in BF16.
  EXPECT_EQ(plan.memory.kv_cache_bytes, 32 * kPageTokens * 2 * 2 * 256 * 2);
  // Three DeltaNet layers, in FP32: 32 heads of 128 x 128, a window of eight tokens with 16 keys
  // and 32 updates each, and three past inputs of 8192 channels. Each of 16 key heads also has a
  // count and 16 decays, in whole vectors.
  const int decays = 16 * round_up(17, panel_width() / 4);
  const int64_t slot_bytes =
      int64_t{3} * (32 * 128 * 128 + 8 * (16 + 32) * 128 + 3 * 8192 + decays) * 4;
  EXPECT_EQ(plan.memory.state_bytes, (2 + 12) * slot_bytes);  // running, and snapshots
  options_.enable_prefix_caching = false;
  EXPECT_EQ(plan_with(64 * kGiB).memory.state_bytes, 2 * slot_bytes);
}

TEST_F(Planner, TheCpuCountsValuesInWholePanels) {
  for (const int head_dim : {80, 7, 72}) {
    checkpoint_.spec.attention.head_dim = head_dim;
    const Plan plan = plan_with(64 * kGiB);
    const int stored = round_up(head_dim, 2) + round_up(head_dim, panel_width());
    EXPECT_EQ(plan.memory.kv_cache_bytes / plan.limits.kv_pages, kPageTokens * 2 * stored * 2);
  }
}

TEST_F(Planner, StatesAreCountedAsEachDeviceStoresThem) {
  options_.max_num_seqs = 2;
  options_.enable_prefix_caching = false;
  const int64_t on_cpu = plan_with(64 * kGiB).memory.state_bytes;
  DeltaSpec& delta = checkpoint_.spec.delta;
  delta.key_dim = 125;
  delta.value_dim = 121;
  EXPECT_EQ(plan_with(64 * kGiB).memory.state_bytes, on_cpu);

  delta.conv_width = 2;
  const int64_t channels = delta.conv_channels();
  device_ = find_device("cuda:sm90");
  EXPECT_EQ(plan_with(64 * kGiB).memory.state_bytes,
            (32 * 128 * 128 * 4 + 3 * channels * 2) * 3 * 2);

  device_ = find_device("ascend:a3");
  const int64_t slot_bytes = (32 * 125 * 121 * 4 + channels * 2) * 3;
  EXPECT_EQ(plan_with(64 * kGiB).memory.state_bytes, 8 * slot_bytes);
  options_.max_num_seqs = 20;
  EXPECT_EQ(plan_with(64 * kGiB).memory.state_bytes, 21 * slot_bytes);
}

TEST_F(Planner, WeightsAreCountedAsEachDeviceStoresThem) {
  for (const char* name : {"cpu", "cuda:sm90", "ascend:a3"}) {
    device_ = find_device(name);
    Weight& gate = checkpoint_.weights.layers[0].moe.experts[0].gate;
    gate.rows = 512;
    const int64_t whole = plan_with(64 * kGiB).memory.weight_bytes;
    gate.rows = 500;
    EXPECT_EQ(plan_with(64 * kGiB).memory.weight_bytes, whole) << name;
  }
}

TEST_F(Planner, UtilizationIsAShareOfTheWholeDevice) {
  device_ = find_device("cuda:sm90");
  device_.total_bytes = 80 * kGiB;
  options_.gpu_memory_utilization = 0.25;
  for (const int64_t available : {79 * kGiB, 30 * kGiB}) {
    const Plan plan = plan_with(available);
    EXPECT_THAT(plan.memory.total_bytes(),
                testing::AllOf(testing::Le(20 * kGiB), testing::Gt(19 * kGiB)));
    EXPECT_THAT(plan.reasons.at("memory.available_bytes"),
                testing::HasSubstr("0.25 allows 20.0 GiB of 80.0 GiB"));
  }
  options_.gpu_memory_utilization = 0.1;
  expect_refusal(79 * kGiB,
                 "0.1 allows 8.0 GiB of 80.0 GiB. It would fit .*without --gpu-memory-utilization");
  EXPECT_FALSE(make_estimate(checkpoint_, device_, options_).fits);
  options_.cache_memory = "20GiB";
  EXPECT_GT(plan_with(79 * kGiB).memory.total_bytes(), 28 * kGiB);
}

TEST_F(Planner, UtilizationNeverPlansMoreThanIsFree) {
  device_.total_bytes = 64 * kGiB;
  options_.gpu_memory_utilization = 0.95;
  const Plan plan = plan_with(9 * kGiB + kGiB / 4);
  EXPECT_LE(plan.memory.total_bytes(), 9 * kGiB);
  EXPECT_LT(plan.limits.max_model_len, 262144);

  options_.gpu_memory_utilization = 0.5;
  options_.ep_size = 4;
  EXPECT_LE(4 * plan_with(60 * kGiB).memory.total_bytes(), 32 * kGiB);
}

TEST_F(Planner, QuantizesAllButTheSmallMatrices) {
  options_.quantize = "w8a8";
  const Plan plan = plan_with(64 * kGiB);
  std::vector<Role> in_float;
  for (const ModulePlan& module : plan.modules) {
    if (module.computed != DType::kInt8) in_float.push_back(module.role);
  }
  EXPECT_THAT(in_float, testing::ElementsAre(Role::kDeltaGates, Role::kRouter, Role::kVector));
  EXPECT_EQ(plan.moe.value().normal_wire, WireFormat::kInt8);
}

TEST_F(Planner, OneFloatExpertKeepsTheDispatchInBf16) {
  for (LayerWeights& layer : checkpoint_.weights.layers) {
    for (FfnWeights& expert : layer.moe.experts) {
      expert.gate.stored = expert.up.stored = expert.down.stored = DType::kInt8;
    }
  }
  EXPECT_EQ(plan_with(64 * kGiB).moe.value().expert_format, "w8a8");
  checkpoint_.weights.layers[2].moe.experts[7].up.stored = DType::kBf16;
  const MoePlan moe = plan_with(64 * kGiB).moe.value();
  EXPECT_EQ(moe.expert_format, "mixed");
  EXPECT_EQ(moe.normal_wire, WireFormat::kBf16);
}

TEST_F(Planner, CudaRoundsOtherFloatsToBf16AndSaysSo) {
  device_ = find_device("cuda:sm90");
  checkpoint_.weights.head.stored = DType::kF16;
  const Plan plan = plan_with(64 * kGiB);
  assign_formats(plan.tensors, checkpoint_.weights);
  EXPECT_EQ(checkpoint_.weights.head.format, DType::kBf16);
  EXPECT_THAT(plan.reasons.at("modules.head"), testing::HasSubstr("cuda has no f16 kernels"));
  EXPECT_EQ(plan.state.conv_dtype, DType::kBf16);
  EXPECT_THAT([&] { make_backend(plan); }, test::refuses<PlanError>("only for plans"));
}

TEST_F(Planner, CudaCountsHeadsAtTheSizeThatItStores) {
  device_ = find_device("cuda:sm90");
  const int64_t bytes_for_256 = plan_with(64 * kGiB).memory.kv_cache_bytes;
  checkpoint_.spec.attention.head_dim = 96;
  EXPECT_EQ(plan_with(64 * kGiB).memory.kv_cache_bytes, bytes_for_256 / 2);
}

TEST_F(Planner, CudaRefusesWhatItsKernelsCannotDo) {
  device_ = find_device("cuda:sm90");
  expect_refusal(4 * kGiB, "It would fit with --tp-size 11$");
  checkpoint_.weights.layers[1].moe.experts[3].gate.stored = DType::kInt8;
  expect_refusal(64 * kGiB, "needs them alike; use --quantize w8a8");
  options_.quantize = "w8a8";
  EXPECT_EQ(plan_with(64 * kGiB).moe.value().expert_format, "w8a8");
  checkpoint_.spec.attention.head_dim = 512;
  expect_refusal(64 * kGiB, "attention head size is 512, and cuda takes at most 256");
}

TEST_F(Planner, TakesThreadsFromTheHostUnlessTold) {
  device_.host_cpus = 48;
  EXPECT_EQ(plan_with(64 * kGiB).threads, 48);
  options_.threads = 3;
  EXPECT_EQ(plan_with(64 * kGiB).threads, 3);
}

TEST_F(Planner, RanksShareTheCpusOfTheirHost) {
  device_.host_cpus = 7;
  options_.ep_size = 3;
  EXPECT_EQ(plan_with(64 * kGiB).threads, 2);
  options_.ep_size = 8;
  EXPECT_EQ(plan_with(64 * kGiB).threads, 1);
  device_.sharing_ranks = 2;
  EXPECT_EQ(plan_with(64 * kGiB).threads, 3);
}

TEST_F(Planner, ARankHoldsItsOwnExpertsAndAllTheRest) {
  constexpr int64_t kExpertBytes = int64_t{3} * 2048 * 512 * 2;
  const MemoryPlan alone = plan_with(64 * kGiB).memory;
  EXPECT_EQ(alone.exchange_bytes, 0);
  options_.ep_size = 3;
  const MemoryPlan shared = plan_with(64 * kGiB).memory;
  EXPECT_EQ(shared.weight_bytes, alone.weight_bytes - kExpertBytes * 4 * (256 - 86));
  EXPECT_EQ(shared.exchange_bytes, 2 * (4 << 20) + 2048 * (8192 + 8 * 4096));

  std::vector placements(4, Placement::contiguous(256, 3));
  placements[2].experts_of_rank[0].push_back(255);
  const test::ScratchFolder folder;
  folder.write("placement.json", placements_json(placements));
  options_.expert_placement = folder.path() / "placement.json";
  const Plan placed = plan_with(64 * kGiB);
  EXPECT_EQ(placed.moe.value().placements, placements);
  EXPECT_EQ(placed.memory.weight_bytes, shared.weight_bytes + kExpertBytes);
}

TEST_F(Planner, RanksOnOneHostMustFitTogether) {
  options_.ep_size = 4;
  EXPECT_LE(4 * plan_with(18 * kGiB).memory.total_bytes(), 18 * kGiB);
  expect_refusal(7 * kGiB, "on each of 4 ranks, weights 3.7 GiB.*with --quantize w4a8");
  device_.sharing_ranks = 1;
  EXPECT_LE(plan_with(7 * kGiB).memory.total_bytes(), 7 * kGiB);
}

TEST_F(Planner, EachRankHasAnAcceleratorToItself) {
  device_ = find_device("cuda:sm90");
  expect_refusal(7 * kGiB, "with --tp-size 3; or with --ep-size 3$");
  options_.ep_size = 4;
  EXPECT_GT(plan_with(7 * kGiB).memory.total_bytes(), 5 * kGiB);
  device_.sharing_ranks = 4;  // as under mpirun
  EXPECT_GT(plan_with(7 * kGiB).memory.total_bytes(), 5 * kGiB);
  options_.ep_size = 17;
  expect_refusal(64 * kGiB, "on cuda it must be from 1 to 16");
}

TEST_F(Planner, ShrinksItsOwnChoicesToFitAndSaysSo) {
  options_.enable_prefix_caching = false;
  const Plan roomy = plan_with(64 * kGiB);
  EXPECT_EQ(roomy.limits.max_model_len, 262144);

  const int64_t tight = roomy.memory.total_bytes() - kGiB / 4;
  const Plan plan = plan_with(tight);
  EXPECT_LE(plan.memory.total_bytes(), tight);
  EXPECT_EQ(plan.limits.max_model_len, plan.limits.kv_pages * kPageTokens);
  EXPECT_THAT(plan.reasons.at("limits.max_model_len"), testing::HasSubstr("lowered from 262144"));

  options_.max_model_len = 262144;
  expect_refusal(tight, "short. It would fit with --max-model-len [0-9]+;");
}

TEST_F(Planner, SnapshotsGiveWayToWhatTheUserAskedFor) {
  options_.max_num_seqs = 1;
  options_.cache_memory = "540MiB";  // the whole context takes 512, and a state 6.84
  EXPECT_EQ(plan_with(64 * kGiB).limits.state_slots, 1 + 25);
  options_.max_model_len = 262144;
  EXPECT_EQ(plan_with(64 * kGiB).limits.state_slots, 1 + 3);
}

TEST_F(Planner, KeepsWithinCacheMemory) {
  options_.cache_memory = "40MB";
  const Plan plan = plan_with(64 * kGiB);
  EXPECT_THAT(plan.memory.kv_cache_bytes + plan.memory.state_bytes,
              testing::AllOf(testing::Le(40'000'000), testing::Gt(39'000'000)));
  options_.max_num_seqs = 16;
  expect_refusal(64 * kGiB, "cache_memory is 38.1 MiB, but .* state 109.[56] MiB");
}

TEST_F(Planner, AdviceForAModelThatIsTooBigWorks) {
  expect_refusal(6 * kGiB, "6.0 GiB is available, which is 2.[0-9] GiB short.*--quantize w8a8");
  options_.quantize = "w8a8";
  EXPECT_LE(plan_with(6 * kGiB).memory.total_bytes(), 6 * kGiB);
  expect_refusal(2 * kGiB, "Only more memory or a smaller model would fit");
}

}  // namespace
}  // namespace sluice
