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
#include "engine/engine_core.h"
#include "executor/rank_group.h"

namespace sluice {
namespace {

using Json = nlohmann::ordered_json;

struct Measurement {
  double seconds = 0;
  ByOp<double> op_seconds = {};
  Work work;
  JobTimes jobs;
};

// Feeds the engine core random prompts. Sampled tokens are fed back; drawn at temperature 1, they
// keep the routing spread, where a greedy loop could settle on a few experts.
class Workload {
 public:
  Workload(EngineCore& core, const Plan& plan, const IndexerSpec& indexer)
      : core_(core),
        indexer_(indexer),
        vocab_size_(plan.vocab_size),
        runs_ahead_(plan.execution.async_scheduling) {}

  Measurement prefill(int tokens) {
    Measurement measurement;
    const auto sequence = start(tokens, 1);
    while (!core_.scheduler.idle()) timed_step(measurement);
    check_health(*sequence);
    return measurement;
  }

  Measurement decode(int steps, int depth, int batch, int longest_output, bool simulates) {
    Measurement measurement;
    while_decoding(depth, batch, longest_output, [&] {
      ThreadPool* const pool = core_.executor->backend().pool;
      if (simulates) pool->simulate(&measurement.jobs);
      for (int step = 0; step < steps; ++step) timed_step(measurement);
      if (simulates) pool->simulate(nullptr);
    });
    if (!runs_ahead_) return measurement;
    // The device worked on while those steps' experts were counted, so others are timed.
    while_decoding(depth, batch, longest_output, [&] {
      core_.iterate();
      const auto start = Clock::now();
      for (int step = 0; step < steps; ++step) core_.iterate();
      measurement.seconds = seconds_since(start);
    });
    return measurement;
  }

 private:
  void while_decoding(int depth, int batch, int longest_output, FunctionRef<void()> work) {
    std::vector<std::unique_ptr<Sequence>> sequences;
    sequences.reserve(batch);
    for (int i = 0; i < batch; ++i) sequences.push_back(start(std::max(depth, 1), longest_output));
    // Sequences that finish their prompts early are already decoding by the time the last does.
    Measurement untimed;
    for (const auto& sequence : sequences) {
      while (sequence->length() == sequence->prompt_length && !sequence->finished())
        timed_step(untimed);
    }
    work();
    for (const auto& sequence : sequences) sequence->cancelled = true;
    for (core_.scheduler.free_finished(); !core_.scheduler.idle(); core_.scheduler.free_finished())
      core_.iterate();
    kept_rows_ = kept_rows();
    for (const auto& sequence : sequences) check_health(*sequence);
  }

  std::unique_ptr<Sequence> start(int prompt_length, int max_tokens) {
    Request request;
    for (int i = 0; i < prompt_length; ++i)
      request.prompt.push_back(static_cast<Token>(mix_bits(draws_++) % vocab_size_));
    request.params.temperature = 1;
    request.params.seed = draws_++;
    request.params.max_tokens = max_tokens;
    request.params.ignore_eos = true;
    request.interactive = false;
    auto sequence = core_.factory.for_generation(std::move(request));
    core_.scheduler.add(*sequence);
    return sequence;
  }

  static void check_health(const Sequence& sequence) {
    if (sequence.finish_reason == FinishReason::kError) throw RequestError(sequence.error);
  }

  ByOp<double> op_seconds() const {
    const ByOp<double>* seconds = core_.executor->backend().op_seconds;
    return seconds != nullptr ? *seconds : ByOp<double>();
  }

  int64_t kept_rows() const {
    const EngineStats stats = core_.scheduler.stats();
    return stats.computed_tokens - stats.drafted_tokens + stats.accepted_tokens;
  }

  void count_rows(const ScheduledSequence& scheduled, Work& work) const {
    const int end = scheduled.sequence->computed;
    const auto scored_blocks = [&](int position) {
      return position < indexer_.first_sparse_position() ? 0 : position / indexer_.compress_ratio;
    };
    ++work.sequences;
    work.rows += scheduled.rows;
    work.outputs += scheduled.outputs;
    work.keys_read += indexer_.attended_keys(end - 1);
    work.blocks_read += scored_blocks(end - 1);
    for (int position = end - scheduled.rows; position < end; ++position) {
      work.keys_attended += indexer_.attended_keys(position);
      work.blocks_scored += scored_blocks(position);
      if (position >= end - scheduled.outputs)
        work.keys_of_outputs += indexer_.attended_keys(position);
    }
  }

  void timed_step(Measurement& measurement) {
    const auto load_before = core_.executor->expert_load();
    const ByOp<double> ops_before = op_seconds();
    const auto start = Clock::now();
    core_.iterate();
    measurement.seconds += seconds_since(start);
    for (size_t op = 0; op < kOpNames.size(); ++op)
      measurement.op_seconds[op] += op_seconds()[op] - ops_before[op];

    Work& work = measurement.work;
    work.tokens += kept_rows() - std::exchange(kept_rows_, kept_rows());
    ++work.steps;
    for (const RankScheduler& rank : core_.scheduler.ranks()) {
      for (const ScheduledSequence& scheduled : rank.batch()) count_rows(scheduled, work);
    }
    const auto load = core_.executor->expert_load();
    for (size_t layer = 0; layer < load.size(); ++layer) {
      for (size_t expert = 0; expert < load[layer].size(); ++expert) {
        work.experts_hit += load[layer][expert] > load_before[layer][expert] ? 1 : 0;
      }
    }
    core_.scheduler.free_finished();
  }

  EngineCore& core_;
  IndexerSpec indexer_;
  int vocab_size_;
  bool runs_ahead_;
  uint64_t draws_ = 0;
  int64_t kept_rows_ = 0;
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
  check("fixed_drafts", benchmark.fixed_drafts.value_or(0), 0, kMaxDrafts);
  check("repeat", benchmark.repeat, 1, 1000);
}

// The first sequence decodes during the steps that the others' prompts take.
int longest_output(const BenchmarkOptions& benchmark, const EngineOptions& options) {
  const int64_t prompts = int64_t{benchmark.batch - 1} * std::max(benchmark.depth, 1);
  const int64_t waiting = ceil_div<int64_t>(
      prompts, std::max(options.max_num_batched_tokens.value() - benchmark.batch + 1, 1));
  const int64_t per_step = 1 + std::clamp(options.num_speculative_tokens.value_or(0), 0, 64);
  return static_cast<int>(std::min<int64_t>(benchmark.decode * per_step + 2 + waiting, 1 << 25));
}

// Unless the user has chosen, the caches are just large enough for the workloads. It sets the
// options that it plans with.
Plan plan_for(const std::vector<BenchmarkOptions>& benchmarks, const Checkpoint& checkpoint,
              const Device& device, EngineOptions& options) {
  const int batch = std::ranges::max(benchmarks, {}, &BenchmarkOptions::batch).batch;
  options.max_num_batched_tokens = options.max_num_batched_tokens.value_or(
      std::max(device.profile.default_batched_tokens, batch));
  options.language_model_only = true;
  // Random weights make useless drafts.
  const auto most_drafts =
      std::ranges::max(benchmarks, {}, &BenchmarkOptions::fixed_drafts).fixed_drafts;
  options.num_speculative_tokens =
      std::max(options.num_speculative_tokens, most_drafts).value_or(0);
  int context = 0;
  int pages = 0;
  for (const BenchmarkOptions& benchmark : benchmarks) {
    const int decoded = std::max(benchmark.depth, 1) + longest_output(benchmark, options);
    context = std::max({context, benchmark.prefill + 1, decoded});
    pages = std::max(pages, benchmark.batch * ceil_div(decoded, device.profile.page_tokens));
  }
  options.enable_prefix_caching = false;  // the prompts are random
  options.cache_dir = options.cache_dir_size = std::nullopt;
  options.max_model_len = options.max_model_len.value_or(context);
  options.max_num_seqs = options.max_num_seqs.value_or(batch);
  Plan plan = make_plan(checkpoint, device, options);
  if (!options.cache_memory && plan.limits.kv_pages < pages) {
    const int64_t page_bytes = plan.memory.kv_cache_bytes / plan.limits.kv_pages;
    options.cache_memory = std::to_string(plan.memory.state_bytes + pages * page_bytes);
    plan = make_plan(checkpoint, device, options);
  }
  const Limits& limits = plan.limits;
  if (limits.max_model_len < context || limits.kv_pages < pages ||
      std::min(limits.max_sequences, limits.max_batched_tokens) < batch) {
    throw PlanError(concat("the workload is ", batch, " sequences of up to ", context,
                           " tokens at once; raise max_model_len, max_num_seqs, "
                           "max_num_batched_tokens or cache_memory, or leave them unset"));
  }
  if (benchmarks.front().profile && (!device.profile.uses_host_memory || plan.groups() > 1))
    throw PlanError(
        "profile times the ops of the CPU rank that has the sequences; use --device cpu, and no "
        "--ep-size");
  if (std::ranges::any_of(benchmarks, &BenchmarkOptions::predict) &&
      (!device.profile.uses_host_memory || plan.ranks > 1))
    throw PlanError("predict is for one rank on the CPU");
  return plan;
}

struct Phases {
  std::optional<Measurement> prefill;
  std::optional<Measurement> decode;
};

Phases measure(Workload& workload, const BenchmarkOptions& benchmark,
               const EngineOptions& options) {
  const int longest = longest_output(benchmark, options);
  return {median_of(benchmark.repeat, benchmark.prefill > 0,
                    [&] { return workload.prefill(benchmark.prefill); }),
          median_of(benchmark.repeat, benchmark.decode > 0, [&] {
            return workload.decode(benchmark.decode, benchmark.depth, benchmark.batch, longest,
                                   benchmark.predict);
          })};
}

// The probe has the threads of all ranks.
DeviceRates probe(Plan plan) {
  plan.threads *= plan.device.sharing_ranks == 0 ? plan.ranks : 1;
  plan.ranks = plan.tp_size = 1;
  plan.offload = {};
  return make_backend(plan).measure_rates();
}

Json profile_of(const Measurement& measurement, const ByOp<Cost>& costs) {
  Json profile;
  const auto add = [&](std::string_view name, double seconds, double minimum) {
    profile[name] = {{"seconds", seconds},
                     {"share_of_time", seconds / measurement.seconds},
                     {"share_of_limit", minimum > 0 ? Json(minimum / seconds) : Json()}};
  };
  double rest = measurement.seconds;
  for (size_t op = 0; op < kOpNames.size(); ++op) {
    const double seconds = measurement.op_seconds[op];
    if (seconds > 0) add(kOpNames[op], seconds, costs[op].min_seconds());
    rest -= seconds;
  }
  add("scheduling", rest, 0);
  return profile;
}

// What it takes to start every core that this machine has on a job, and to learn that all are done.
double barrier_seconds() {
  constexpr int kJobs = 10000;
  ThreadPool pool(usable_cpus());
  const auto start = Clock::now();
  for (int job = 0; job < kJobs; ++job) {
    std::atomic<int> absent = pool.size();
    pool.run(pool.size(), [&](int, int) {
      for (--absent; absent > 0;) std::this_thread::yield();
    });
  }
  return seconds_since(start) / kJobs;
}

// It supposes that each core would keep the memory bandwidth that one has alone.
Json prediction_of(const Measurement& measurement) {
  const auto [barriers, job_seconds, task_seconds, parallel_seconds] = measurement.jobs;
  const auto steps = static_cast<double>(measurement.work.steps);
  const double barrier = barrier_seconds();
  const double serial = measurement.seconds - job_seconds;
  const double seconds = serial + parallel_seconds + static_cast<double>(barriers) * barrier;
  return {{"barriers_per_step", static_cast<double>(barriers) / steps},
          {"barrier_us", 1e6 * barrier},
          {"serial_ms", 1e3 * serial / steps},
          {"step_ms", 1e3 * seconds / steps},
          {"speed_up", (serial + task_seconds) / seconds}};
}

class Reporter {
 public:
  Reporter(ModelSpec spec, const Plan& plan, double load_seconds)
      : spec_(std::move(spec)), plan_(plan), load_seconds_(load_seconds) {}

  std::string report(const BenchmarkOptions& benchmark, const Phases& phases) const {
    Json report = {{"device", plan_.device.profile.name},
                   {"isa", plan_.device.isa},
                   {"ep_size", plan_.ranks},
                   {"tp_size", plan_.tp_size},
                   {"threads", plan_.threads},
                   {"expert_format", plan_.moe ? Json(plan_.moe->expert_format) : Json()},
                   {"layers", plan_.layers},
                   {"experts", spec_.moe.experts},
                   {"prefill", benchmark.prefill},
                   {"decode", benchmark.decode},
                   {"depth", benchmark.depth},
                   {"batch", benchmark.batch},
                   {"load_s", load_seconds_},
                   {"weight_bytes", plan_.memory.weight_bytes},
                   {"peak_rss_bytes", peak_bytes_},
                   {"bandwidth_gb_s", rates_.bytes_per_second / 1e9},
                   {"int8_gop_s", rates_.int8_ops_per_second / 1e9},
                   {"float_gflop_s", rates_.float_ops_per_second / 1e9}};
    add_phase("prefill", phases.prefill, benchmark.profile, report);
    add_phase("decode", phases.decode, benchmark.profile, report);
    if (benchmark.predict && phases.decode)
      report["decode_prediction"] = prediction_of(*phases.decode);
    return report.dump();
  }

 private:
  void add_phase(const std::string& phase, const std::optional<Measurement>& measurement,
                 bool profiles, Json& report) const {
    for (const char* field :
         {"_tok_s", "_step_ms", "_limit_tok_s", "_share_of_limit", "_experts_hit"})
      report[phase + field] = nullptr;
    if (!measurement) return;
    const Work& work = measurement->work;
    const ByOp<Cost> costs = min_costs(work, spec_, plan_, rates_);
    Cost total;
    for (const Cost& cost : costs) total += cost;
    report[phase + "_tok_s"] = static_cast<double>(work.tokens) / measurement->seconds;
    report[phase + "_step_ms"] = 1e3 * measurement->seconds / static_cast<double>(work.steps);
    report[phase + "_limit_tok_s"] = static_cast<double>(work.tokens) / total.min_seconds();
    report[phase + "_share_of_limit"] = total.min_seconds() / measurement->seconds;
    if (plan_.moe) {
      report[phase + "_experts_hit"] = static_cast<double>(work.experts_hit) /
                                       static_cast<double>(work.steps) /
                                       spec_.count(FeedForward::kMoe);
    }
    if (profiles) report[phase + "_profile"] = profile_of(*measurement, costs);
  }

  ModelSpec spec_;
  const Plan& plan_;
  double load_seconds_;
  int64_t peak_bytes_ = peak_resident_bytes();  // before the probe's buffer can add to it
  DeviceRates rates_ = probe(plan_);
};

}  // namespace

std::vector<std::string> run_benchmarks(const std::vector<BenchmarkOptions>& benchmarks,
                                        const EngineOptions& options,
                                        const LoadProgress& progress) {
  std::ranges::for_each(benchmarks, check_options);
  const BenchmarkOptions& first = benchmarks.at(0);
  CheckpointOrigin origin;
  if (first.shape.empty()) {
    origin.path = first.model;
  } else {
    origin = shaped_checkpoint(first.shape, first.layers).origin;
  }
  origin.hf_overrides = options.hf_overrides;
  Checkpoint checkpoint = reopen_checkpoint(origin);
  const ModelSpec spec = checkpoint.spec;
  EngineOptions planned = options;
  if (first.profile && !options.tp_size) planned.ep_size = options.ep_size.value_or(1);
  auto ranks = std::make_unique<RankGroup>(checkpoint, planned);
  planned = ranks->options();
  const Plan plan = plan_for(benchmarks, checkpoint, ranks->device(), planned);

  std::vector<Phases> results;
  double load_seconds = 0;
  {
    const auto start = Clock::now();
    EngineCore core(plan, ranks->load(std::move(checkpoint), planned, plan, progress));
    const ScopedAffinity pinned = ranks->pin_to_own_node();
    load_seconds = seconds_since(start);
    Workload workload(core, plan, spec.attention.indexer);
    const int longest = std::ranges::max(benchmarks, {}, &BenchmarkOptions::prefill).prefill;
    workload.prefill(std::clamp(longest, 1, plan.limits.max_batched_tokens));  // warms up
    for (const BenchmarkOptions& benchmark : benchmarks) {
      core.scheduler.speculator().fix_drafts(benchmark.fixed_drafts);
      results.push_back(measure(workload, benchmark, planned));
    }
  }
  ranks.reset();

  const Reporter reporter(spec, plan, load_seconds);
  std::vector<std::string> reports;
  for (size_t index = 0; index < results.size(); ++index)
    reports.push_back(reporter.report(benchmarks[index], results[index]));
  return reports;
}

}  // namespace sluice
