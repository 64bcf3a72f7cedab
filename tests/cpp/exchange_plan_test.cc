// How the planner resolves device x expert format x wire format x mode x path.

#include <nlohmann/json.hpp>

#include "backend/ascend/profile.h"
#include "backend/devices.h"
#include "base/text.h"
#include "diagnostics/shapes.h"
#include "plan/exchange.h"
#include "plan/plan.h"
#include "sluice/error.h"
#include "support/matchers.h"

namespace sluice {
namespace {

using testing::HasSubstr;

struct ExchangeCase {
  std::string device;
  std::set<DType> experts = {DType::kInt8};
  std::string dtype = "auto";
  std::string mode = "auto";
  std::string path = "auto";
  int ranks = 8;

  MoePlan plan(Reasons& reasons) const {
    EngineOptions options;
    options.dispatch_dtype = dtype;
    options.dispatch_mode = mode;
    options.moe = path;
    return plan_exchange(find_device(device), experts, ranks, options, reasons);
  }

  MoePlan plan() const {
    Reasons reasons;
    return plan(reasons);
  }

  // The path and the two modes' wire formats, or the refusal.
  std::string outcome() const {
    try {
      const MoePlan moe = plan();
      return concat(moe.fused ? "fused " : "unfused ", wire_name(moe.normal_wire), ' ',
                    wire_name(moe.low_latency_wire));
    } catch (const PlanError& error) {
      return concat("refused: ", error.what());
    }
  }

  bool is_refused() const { return outcome().starts_with("refused"); }
  bool has_int8_experts() const { return experts == std::set{DType::kInt8}; }
  bool asks_for_loss() const {
    return dtype != "auto" && dtype != "bf16" && (dtype != "int8" || !has_int8_experts());
  }
};

void for_every_combination(FunctionRef<void(const ExchangeCase&)> check) {
  const std::vector<std::set<DType>> formats = {
      {DType::kInt8}, {DType::kBf16}, {DType::kF16}, {DType::kBf16, DType::kInt8}};
  for (const char* device : {"cpu", "cuda:sm90", "ascend:a2", "ascend:a3", "ascend:a5",
                             "ascend:310p", "ascend:unknown"}) {
    for (const std::set<DType>& experts : formats) {
      for (const char* dtype : {"auto", "bf16", "int8", "fp8", "mxfp8", "mxfp4"}) {
        for (const char* mode : {"auto", "normal", "low_latency"}) {
          for (const char* path : {"auto", "fused", "unfused"}) {
            SCOPED_TRACE(concat(device, ", ", experts.size(), " formats from ",
                                dtype_name(*experts.begin()), ", ", dtype, ", ", mode, ", ", path));
            check({device, experts, dtype, mode, path});
          }
        }
      }
    }
  }
}

TEST(ExchangePlan, EveryRequestIsObeyedWithReasonsOrRefused) {
  for_every_combination([](const ExchangeCase& request) {
    if (request.is_refused()) {
      EXPECT_NE(request.device, "cpu");
      const bool must_work =
          request.path == "auto" && request.dtype != "bf16" && !request.asks_for_loss();
      EXPECT_FALSE(must_work) << request.outcome();
      EXPECT_THAT(request.outcome(), HasSubstr("; use "));
      return;
    }
    Reasons reasons;
    const MoePlan moe = request.plan(reasons);
    EXPECT_THAT(request.path, testing::AnyOf("auto", moe.fused ? "fused" : "unfused"));
    EXPECT_EQ(moe.lossy, request.asks_for_loss());
    EXPECT_TRUE(request.device == "cpu" || !moe.lossy);
    for (const char* field : {"path", "expert_format", "dispatch_mode", "dispatch_dtype"})
      EXPECT_NE(reasons[concat("moe.", field)], "") << field;

    const std::string by_default = request.has_int8_experts() ? "int8" : "bf16";
    const std::string wanted = request.dtype == "auto" ? by_default : request.dtype;
    for (const int rows : {1, 1 << 20}) {
      const DispatchMode mode = moe.mode_for(rows);
      EXPECT_THAT(request.mode, testing::AnyOf("auto", std::string(mode_name(mode))));
      if (wire_name(moe.wire_for(mode)) == wanted) continue;
      // The one substitution, which is lossless.
      EXPECT_NE(request.device, "cpu");
      EXPECT_EQ(wanted, "int8");
      EXPECT_EQ(moe.wire_for(mode), WireFormat::kBf16);
      EXPECT_THAT(reasons["moe.dispatch_dtype"], HasSubstr("quantises on arrival"));
    }
  });
}

TEST(ExchangePlan, ARefusedWireListsExactlyTheOnesThatWork) {
  for_every_combination([](const ExchangeCase& request) {
    if (request.path != "auto" || request.mode != "auto" || !request.is_refused()) return;
    std::vector<std::string> working;
    for (const char* dtype : {"auto", "bf16", "int8", "fp8", "mxfp8", "mxfp4"}) {
      ExchangeCase other = request;
      other.dtype = dtype;
      if (!other.is_refused()) working.emplace_back(dtype);
    }
    EXPECT_THAT(request.outcome(), HasSubstr(concat("use one of ", join(working), ", or")));
  });
}

// SGLang's cases for W8A8 on Ascend, each with and without the variable that forces its INT8.
TEST(ExchangePlan, SglangsTwentyCases) {
  struct Row {
    const char* device;
    const char* dtype;
    const char* outcome;
  };
  const char* refused = "refused: .*w8a8 experts .* take int8 rows.* auto, bf16, int8";
  const std::vector<Row> rows = {{"ascend:a3", "auto", "^fused int8 int8"},
                                 {"ascend:a3", "int8", "^fused int8 int8"},
                                 {"ascend:a3", "bf16", "^unfused bf16 bf16"},
                                 {"ascend:a3", "fp8", refused},
                                 {"ascend:a5", "auto", "^fused int8 int8"},
                                 {"ascend:a5", "int8", "^fused int8 int8"},
                                 {"ascend:a5", "bf16", "^unfused bf16 bf16"},
                                 {"ascend:a5", "fp8", refused},
                                 {"ascend:a5", "mxfp8", refused},
                                 {"ascend:a5", "mxfp4", refused}};
  // NOLINTBEGIN(concurrency-mt-unsafe)
  for (const char* forced : {"0", "1"}) {
    setenv("DEEP_NORMAL_MODE_USE_INT8_QUANT", forced, 1);
    for (const Row& row : rows) {
      const ExchangeCase request = {.device = row.device, .dtype = row.dtype};
      EXPECT_THAT(request.outcome(), testing::ContainsRegex(row.outcome))
          << row.device << ' ' << row.dtype;
    }
  }
  unsetenv("DEEP_NORMAL_MODE_USE_INT8_QUANT");
  // NOLINTEND(concurrency-mt-unsafe)
}

TEST(ExchangePlan, A2SendsBf16BetweenHostsInNormalMode) {
  EXPECT_EQ((ExchangeCase{.device = "ascend:a2", .path = "unfused", .ranks = 8}.outcome()),
            "unfused int8 int8");
  EXPECT_EQ((ExchangeCase{.device = "ascend:a2", .path = "unfused", .ranks = 16}.outcome()),
            "unfused bf16 int8");
}

TEST(ExchangePlan, FusedFusesOrFailsWhereAutoFallsBackAndSaysWhy) {
  const std::vector<std::pair<ExchangeCase, const char*>> obstacles = {
      {{.device = "ascend:310p"}, "ascend:310p has no fused operator"},
      {{.device = "ascend:a3", .ranks = 17}, "joins at most 16 ranks"},
      {{.device = "ascend:a3", .experts = {DType::kBf16, DType::kInt8}}, "in one format"},
      {{.device = "ascend:a3", .dtype = "bf16"}, "sends w8a8 experts only int8 rows"}};
  for (auto [request, cause] : obstacles) {
    Reasons reasons;
    EXPECT_FALSE(request.plan(reasons).fused);
    EXPECT_THAT(reasons["moe.path"], HasSubstr(cause));
    request.path = "fused";
    EXPECT_THAT(request.outcome(),
                testing::AllOf(HasSubstr("moe is fused, but"), HasSubstr(cause)));
  }
  const ExchangeCase bf16 = {.device = "ascend:a3", .experts = {DType::kBf16}, .ranks = 16};
  EXPECT_EQ(bf16.outcome(), "fused bf16 bf16");
}

TEST(ExchangePlan, CudaIsFusedAndCarriesWhatItsExpertsTake) {
  EXPECT_EQ(ExchangeCase{.device = "cuda:sm90"}.outcome(), "fused int8 int8");
  EXPECT_THAT((ExchangeCase{.device = "cuda:sm90", .dtype = "bf16"}.outcome()),
              HasSubstr("use one of auto, int8, or --device cpu"));
  EXPECT_EQ((ExchangeCase{.device = "cuda:sm90", .path = "unfused"}.outcome()),
            "unfused int8 int8");
  EXPECT_THAT((ExchangeCase{.device = "cuda:sm90", .path = "unfused", .ranks = 1}.outcome()),
              HasSubstr("cuda has only the fused operator on one rank"));
}

TEST(ExchangePlan, GpusThatCannotReachEachOtherAreUnfusedAndSayWhy) {
  Device device = find_device("cuda:sm90");
  device.shares_memory = false;
  Reasons reasons;
  EXPECT_TRUE(plan_exchange(device, {DType::kInt8}, 1, {}, reasons).fused);
  EXPECT_FALSE(plan_exchange(device, {DType::kInt8}, 2, {}, reasons).fused);
  EXPECT_THAT(reasons["moe.path"], HasSubstr("one host"));
}

TEST(ExchangePlan, AutoTakesLowLatencyForSmallSteps) {
  const MoePlan moe = ExchangeCase{.device = "cpu"}.plan();
  EXPECT_EQ(moe.mode_for(0), DispatchMode::kLowLatency);
  EXPECT_EQ(moe.mode_for(32), DispatchMode::kLowLatency);
  EXPECT_EQ(moe.mode_for(33), DispatchMode::kNormal);
}

TEST(ExchangePlan, MisspeltOptionsListTheSpellings) {
  EXPECT_THAT((ExchangeCase{.device = "cpu", .dtype = "nvfp4"}.outcome()),
              HasSubstr("\"nvfp4\"; it must be one of auto, bf16, int8, fp8, mxfp8, mxfp4"));
  EXPECT_THAT((ExchangeCase{.device = "cpu", .mode = "low-latency"}.outcome()),
              HasSubstr("auto, normal, low_latency"));
  EXPECT_THAT((ExchangeCase{.device = "cpu", .path = ""}.outcome()),
              HasSubstr("auto, fused, unfused"));
}

TEST(ExchangePlan, TheOperatorAloneGetsOnePlacement) {
  const Device cpu = find_device("cpu");
  const MoePlan moe = plan_moe_operator(cpu, {DType::kInt8}, 10, 3, {});
  EXPECT_EQ(moe.normal_wire, WireFormat::kInt8);
  EXPECT_THAT(moe.placements, testing::ElementsAre(Placement::contiguous(10, 3)));
  for (const int ranks : {0, 65}) {
    EXPECT_THAT([&] { plan_moe_operator(cpu, {DType::kInt8}, 10, ranks, {}); },
                test::refuses<PlanError>("on cpu it must be from 1 to 64"));
  }
}

Plan plan_for_chip(std::string_view soc_name) {
  Device device = ascend::describe_chip(soc_name);
  device.available_bytes = int64_t{64} << 30;
  EngineOptions options;
  options.ep_size = 2;
  return make_plan(shaped_checkpoint("qwen3.5-35b-a3b", 4), device, options);
}

TEST(AscendPlan, ChipsAreKnownByTheStartOfTheirName) {
  for (const auto& [soc_name, chip] :
       {std::pair("Ascend910B4-1", "a2"), std::pair("Ascend910_9363", "a3"),
        std::pair("Ascend950PR_9599", "a5")}) {
    const Plan plan = plan_for_chip(soc_name);
    EXPECT_EQ(plan.device.isa, chip);
    EXPECT_EQ(plan.state.conv_dtype, DType::kBf16);
    EXPECT_THAT(plan.warnings, testing::IsEmpty());
  }
}

TEST(AscendPlan, AChipWithoutBf16GetsF16) {
  const Plan plan = plan_for_chip("Ascend310P3");
  EXPECT_EQ(plan.state.conv_dtype, DType::kF16);
  EXPECT_EQ(plan.state.recurrent_dtype, DType::kF32);
  EXPECT_EQ(plan.moe.value().expert_format, "f16");
  EXPECT_THAT(plan.warnings, testing::IsEmpty());
}

TEST(AscendPlan, AFailedQueryGivesTheLeastTableAndOneWarning) {
  for (const char* soc_name : {"", "Ascend1000"}) {
    const auto json = nlohmann::json::parse(plan_for_chip(soc_name).json());
    EXPECT_EQ(json["moe"]["path"], "unfused");
    EXPECT_EQ(json["state"]["conv_dtype"], "f16");
    EXPECT_THAT(json["warnings"].get<std::vector<std::string>>(),
                testing::ElementsAre(HasSubstr("query failed")));
  }
}

}  // namespace
}  // namespace sluice
