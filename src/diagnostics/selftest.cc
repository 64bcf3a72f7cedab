#include "diagnostics/selftest.h"

#include <numeric>

#include "backend/devices.h"
#include "backend/reference/reference_backend.h"
#include "base/text.h"
#include "diagnostics/op_cases.h"
#include "engine/engine_core.h"
#include "executor/rank_group.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// Every token takes every expert, so that rounding cannot change a route.
constexpr const char* kSelftestConfig = R"({
  "model_type": "qwen3_5_moe", "vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2,
  "full_attention_interval": 2, "max_position_embeddings": 128,
  "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
  "linear_num_key_heads": 1, "linear_num_value_heads": 2,
  "linear_key_head_dim": 32, "linear_value_head_dim": 32,
  "num_experts": 16, "num_experts_per_tok": 16,
  "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32})";
// Two layers of some twenty roundings to BF16, or of eight to INT8 with a peak of 4 times the RMS.
constexpr double kBf16ModelLimit = 0.02;
constexpr double kW8a8ModelLimit = 0.06;

// The logits of a prompt for each of `prompts` ranks.
OpResult model_logits(const EngineOptions& options, int prompts, std::string& operators) {
  Checkpoint checkpoint = random_checkpoint(kSelftestConfig);
  RankGroup ranks(checkpoint, options);
  operators = ranks.device().operators;
  const Plan plan = make_plan(checkpoint, ranks.device(), ranks.options());
  EngineCore core(plan, ranks.load(std::move(checkpoint), ranks.options(), plan, {}));
  std::vector<std::vector<float>> logits(prompts);
  std::vector<std::unique_ptr<Sequence>> sequences;
  for (int index = 0; index < prompts; ++index) {
    std::vector<Token> prompt(index == 0 ? 70 : 1 + index % 8);
    std::iota(prompt.begin(), prompt.end(), index % 128);
    core.scheduler.add(*sequences.emplace_back(core.factory.for_scoring(prompt, logits[index])));
  }
  for (; !core.scheduler.idle(); core.scheduler.free_finished()) core.iterate();
  OpResult result = {.cols = plan.vocab_size, .values = {}};
  for (const auto& rows : logits)
    result.values.insert(result.values.end(), rows.begin(), rows.end());
  return result;
}

void check_ranks(EngineOptions options, SelftestReport& report) {
  const int ranks = options.ep_size.value_or(1);
  options.max_num_batched_tokens = 128;
  for (const char* quantize : {"none", "w8a8"}) {
    EngineOptions on_cpu;
    on_cpu.device = "cpu";
    on_cpu.ep_size = 1;
    on_cpu.quantize = options.quantize = quantize;
    std::string operators;
    const OpResult expected = model_logits(on_cpu, ranks, operators);
    const bool is_int8 = options.quantize == "w8a8";
    for (const char* path : {"fused", "unfused"}) {
      options.moe = path;
      OpCheck check = {
          .name = concat(is_int8 ? "w8a8" : "bf16", " model on ", ranks, " ranks, ", path),
          .error = 0,
          .limit = is_int8 ? kW8a8ModelLimit : kBf16ModelLimit,
          .failure = {}};
      try {
        check.error = worst_row_error(model_logits(options, ranks, operators), expected);
      } catch (const Error& error) {
        check.failure = concat(error.what(), operators.empty() ? "" : ". Operators: ", operators);
      }
      report.checks.push_back(std::move(check));
    }
  }
}

}  // namespace

SelftestReport run_selftest(const EngineOptions& options) {
  const Plan plan = plan_without_model(find_device(options.device, 0, options.custom_kernels),
                                       options, kOpCaseLimits);
  const DeviceProfile& device = plan.device.profile;
  SelftestReport report;
  report.device = concat(device.name, " (", plan.device.isa, ')');
  report.facts = concat("Device: ", report.device, "; ", plan.device.reason,
                        "\nFree memory: ", format_bytes(plan.device.available_bytes));
  if (!plan.device.operators.empty()) report.facts += "\nOperators: " + plan.device.operators;
  for (const std::string& warning : plan.warnings) report.facts += "\nWarning: " + warning;
  check_can_run(plan);
  for (const OpCase& op : op_cases(device)) {
    OpCheck check = {.name = op.name, .error = 0, .limit = op.limit, .failure = {}};
    try {
      check.error = worst_row_error(op.run(make_backend(plan)),
                                    op.run(reference::make_backend(kOpCaseLimits)));
    } catch (const DeviceError& error) {
      check.failure = error.what();
    }
    report.checks.push_back(std::move(check));
  }
  if (options.ep_size) check_ranks(options, report);
  return report;
}

}  // namespace sluice
