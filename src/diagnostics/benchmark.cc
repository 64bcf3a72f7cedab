#include "diagnostics/benchmark.h"

#include <algorithm>
#include <chrono>

#include <nlohmann/json.hpp>

#include "backend/devices.h"
#include "base/host.h"
#include "base/numbers.h"
#include "base/text.h"
#include "diagnostics/roofline.h"
#include "diagnostics/shapes.h"
#include "engine/rank_group.h"

namespace sluice {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Measurement {
  double seconds = 0;
  Work work;
};

// Feeds the step loop random prompts. Sampled tokens are fed back; drawn at temperature 1, they
// keep the routing spread, where a greedy loop could settle on a few experts.
class Workload {
 public:
  Workload(StepLoop& loop, int vocab_size) : loop_(loop), vocab_size_(vocab_size) {}

  Measurement prefill(int tokens) {
    Measurement measurement;
    const auto sequence = start(tokens, 1);
    while (!loop_.idle()) timed_step(measurement);
    check_health(*sequence);
    return measurement;
  }

  Measurement decode(int steps, int depth, int batch, int longest_output) {
    std::vector<std::unique_ptr<Sequence>> sequences;
    sequences.reserve(batch);
    for (int i = 0; i < batch; ++i) sequences.push_back(start(std::max(depth, 1), longest_output));
    // Sequences that finish their prompts early are already decoding by the time the last does.
    Measurement untimed;
    for (const auto& sequence : sequences) {
      while (sequence->length() == sequence->prompt_length && !sequence->finished())
        timed_step(untimed);
    }

    Measurement measurement;
    for (int step = 0; step < steps; ++step) timed_step(measurement);
    for (const auto& sequence : sequences) sequence->cancelled = true;
    loop_.retire();
    for (const auto& sequence : sequences) check_health(*sequence);
    return measurement;
  }

 private:
  std::unique_ptr<Sequence> start(int prompt_length, int max_tokens) {
    Request request;
    for (int i = 0; i < prompt_length; ++i)
      request.prompt.push_back(static_cast<Token>(mix_bits(draws_++) % vocab_size_));
    request.params.temperature = 1;
    request.params.seed = draws_++;
    request.params.max_tokens = max_tokens;
    request.params.ignore_eos = true;
    request.interactive = false;
    auto sequence = loop_.factory().to_generate(std::move(request));
    loop_.add(*sequence);
    return sequence;
  }

  static void check_health(const Sequence& sequence) {
    if (sequence.finish_reason == FinishReason::kError) throw RequestError(sequence.error);
  }

  void timed_step(Measurement& measurement) {
    const auto load_before = loop_.expert_load();
    const auto start = Clock::now();
    loop_.step();
    measurement.seconds += seconds_since(start);

    Work& work = measurement.work;
    ++work.steps;
    for (int rank = 0; rank < loop_.ranks(); ++rank) {
      for (const Scheduled& share : loop_.scheduled(rank)) {
        const int64_t end = share.sequence->computed;
        ++work.sequences;
        work.rows += share.rows;
        work.outputs += share.outputs;
        work.keys_read += end;
        work.keys_attended += share.rows * (2 * end - share.rows + 1) / 2;
      }
    }
    const auto load = loop_.expert_load();
    for (size_t layer = 0; layer < load.size(); ++layer) {
      for (size_t expert = 0; expert < load[layer].size(); ++expert) {
        work.experts_hit += load[layer][expert] > load_before[layer][expert] ? 1 : 0;
      }
    }
    loop_.retire();
  }

  StepLoop& loop_;
  int vocab_size_;
  uint64_t draws_ = 0;
};

std::optional<Measurement> median_of(int repeat, bool wanted, FunctionRef<Measurement()> measure) {
  if (!wanted) return std::nullopt;
  std::vector<Measurement> runs(repeat);
  std::ranges::generate(runs, measure);
  std::ranges::sort(runs, {}, &Measurement::seconds);
  return runs[runs.size() / 2];
}

void check_options(const BenchmarkOptions& benchmark) {
  if (benchmark.model.empty() == benchmark.shape.empty())
    throw PlanError("give either a model or a shape");
  if (benchmark.layers && benchmark.shape.empty())
    throw PlanError("layers applies only to a shape");
  const auto check = [](const char* name, int value, int lowest, int highest) {
    if (value < lowest || value > highest) {
      throw PlanError(concat(name, " is ", value, "; it must be from ", lowest, " to ", highest));
    }
  };
  check("prefill", benchmark.prefill, 0, 1 << 24);
  check("decode", benchmark.decode, 0, 1 << 24);
  check("depth", benchmark.depth, 0, 1 << 24);
  check("batch", benchmark.batch, 1, 4096);
  check("repeat", benchmark.repeat, 1, 1000);
}

// The first sequence decodes during the steps that the others' prompts take.
int longest_output(const BenchmarkOptions& benchmark, int batched_tokens) {
  const int64_t prompts = int64_t{benchmark.batch - 1} * std::max(benchmark.depth, 1);
  const int64_t waiting =
      ceil_div<int64_t>(prompts, std::max(batched_tokens - benchmark.batch + 1, 1));
  return static_cast<int>(std::min<int64_t>(benchmark.decode + 1 + waiting, 1 << 25));
}

// Unless the user has chosen, the caches are just large enough for the workload. It sets the
// options that it plans with.
Plan plan_for(const BenchmarkOptions& benchmark, const Checkpoint& checkpoint, const Device& device,
              EngineOptions& options) {
  const int batched_tokens = options.max_num_batched_tokens.value_or(
      std::max(device.capabilities.default_batched_tokens, benchmark.batch));
  const int decoded = std::max(benchmark.depth, 1) + longest_output(benchmark, batched_tokens);
  const int context = std::max(benchmark.prefill + 1, decoded);
  options.max_num_batched_tokens = batched_tokens;
  options.enable_prefix_caching = false;  // the prompts are random
  options.max_model_len = options.max_model_len.value_or(context);
  options.max_num_seqs = options.max_num_seqs.value_or(benchmark.batch);
  const int pages = benchmark.batch * ceil_div(decoded, kPageTokens);
  Plan plan = make_plan(checkpoint, device, options);
  if (!options.cache_memory && plan.limits.kv_pages < pages) {
    const int64_t page_bytes = plan.memory.kv_cache_bytes / plan.limits.kv_pages;
    options.cache_memory = std::to_string(plan.memory.state_bytes + pages * page_bytes);
    plan = make_plan(checkpoint, device, options);
  }
  const Limits& limits = plan.limits;
  if (limits.max_model_len < context || limits.kv_pages < pages ||
      std::min(limits.max_sequences, limits.max_batched_tokens) < benchmark.batch) {
    throw PlanError(concat("the workload is ", benchmark.batch, " sequences of up to ", context,
                           " tokens at once; raise max_model_len, max_num_seqs, "
                           "max_num_batched_tokens or cache_memory, or leave them unset"));
  }
  return plan;
}

void report_phase(const std::string& phase, const std::optional<Measurement>& measurement,
                  const ModelSpec& spec, const Plan& plan, const DeviceRates& rates, Json& report) {
  for (const char* field : {"_tok_s", "_limit_tok_s", "_share_of_limit", "_experts_hit"})
    report[phase + field] = nullptr;
  if (!measurement) return;
  const Work& work = measurement->work;
  const double least = least_seconds(work, spec, plan, rates);
  report[phase + "_tok_s"] = static_cast<double>(work.rows) / measurement->seconds;
  report[phase + "_limit_tok_s"] = static_cast<double>(work.rows) / least;
  report[phase + "_share_of_limit"] = least / measurement->seconds;
  if (plan.moe) {
    report[phase + "_experts_hit"] = static_cast<double>(work.experts_hit) /
                                     static_cast<double>(work.steps) /
                                     spec.count(FeedForward::kMoe);
  }
}

}  // namespace

std::string run_benchmark(const BenchmarkOptions& benchmark, const EngineOptions& options,
                          const LoadProgress& progress) {
  check_options(benchmark);
  Checkpoint checkpoint = benchmark.shape.empty()
                              ? open_checkpoint(benchmark.model)
                              : shaped_checkpoint(benchmark.shape, benchmark.layers);
  const ModelSpec spec = checkpoint.spec;
  auto ranks = std::make_unique<RankGroup>(checkpoint, options);
  EngineOptions planned = ranks->options();
  const Plan plan = plan_for(benchmark, checkpoint, ranks->device(), planned);
  Json report = {{"device", plan.device.capabilities.name},
                 {"isa", plan.device.isa},
                 {"ep_size", plan.ranks},
                 {"threads", plan.threads},
                 {"expert_format", plan.moe ? Json(plan.moe->expert_format) : Json()},
                 {"layers", plan.layers},
                 {"experts", spec.moe.experts},
                 {"prefill", benchmark.prefill},
                 {"decode", benchmark.decode},
                 {"depth", benchmark.depth},
                 {"batch", benchmark.batch}};

  std::optional<Measurement> prefill;
  std::optional<Measurement> decode;
  {
    const auto start = Clock::now();
    const auto loop = ranks->load(std::move(checkpoint), planned, plan, progress);
    const ScopedAffinity pinned = ranks->pin_to_front_node();
    report["load_s"] = seconds_since(start);
    Workload workload(*loop, spec.vocab_size);
    workload.prefill(std::clamp(benchmark.prefill, 1, plan.limits.max_batched_tokens));  // warms up
    prefill = median_of(benchmark.repeat, benchmark.prefill > 0,
                        [&] { return workload.prefill(benchmark.prefill); });
    const int longest = longest_output(benchmark, plan.limits.max_batched_tokens);
    decode = median_of(benchmark.repeat, benchmark.decode > 0, [&] {
      return workload.decode(benchmark.decode, benchmark.depth, benchmark.batch, longest);
    });
  }
  ranks.reset();
  report["weight_bytes"] = plan.memory.weight_bytes;
  report["peak_rss_bytes"] = peak_resident_bytes();

  // The probe comes last so that its buffer adds nothing to the peak. It has all ranks' threads.
  Plan alone = plan;
  alone.threads *= plan.device.sharing_ranks == 0 ? plan.ranks : 1;
  alone.ranks = 1;
  const DeviceRates rates = make_backend(alone)->measure_rates();
  report["bandwidth_gb_s"] = rates.bytes_per_second / 1e9;
  report["int8_gop_s"] = rates.int8_ops_per_second / 1e9;
  report["float_gflop_s"] = rates.float_ops_per_second / 1e9;
  report_phase("prefill", prefill, spec, plan, rates, report);
  report_phase("decode", decode, spec, plan, rates, report);
  return report.dump();
}

}  // namespace sluice
