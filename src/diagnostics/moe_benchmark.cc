#include "diagnostics/moe_benchmark.h"

#include <algorithm>
#include <array>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/host.h"
#include "base/numbers.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "comm/shared_memory.h"
#include "diagnostics/moe_workload.h"
#include "diagnostics/slow_link.h"
#include "operator/moe_operator.h"

namespace sluice {
namespace {

using Report = nlohmann::ordered_json;

// Small calls are timed several at a time, each with its own tokens, so that their experts fall
// on the ranks in many ways and come from memory and not from a cache.
struct MoeCalls {
  int tokens = 0;
  int count = 0;
  RandomTokens inputs;
};

// The ranks of one path.
class TimedGroup {
 public:
  TimedGroup(int ranks, const MoeOptions& options, const MoeLayerView& layer)
      : hidden_size_(layer.routed.gate.values.shape.back()),
        link_(ranks),
        ranks_(ranks),
        threads_(ranks) {
    auto transports = make_thread_group(ranks);
    threads_.run(ranks, [&](int rank, int) {
      ranks_[rank] =
          std::make_unique<MoeOperator>(link_.attach(std::move(transports[rank])), ranks, options);
      ranks_[rank]->pack(layer);
    });
  }

  const Plan& plan() const { return ranks_[0]->plan(); }
  const std::vector<float>& results() const { return results_; }
  SlowLink& link() { return link_; }

  // Returns the seconds per call.
  double run(const MoeCalls& calls, int count) {
    results_.resize(count * hidden_size_ * calls.tokens);
    link_.take_transfers();
    started_ = SlowLink::Clock::now();
    threads_.run(size(), [&](int rank, int) {
      const auto share = [&](int end) { return ceil_div(calls.tokens * end, size()); };
      const int rows = share(rank + 1) - share(rank);
      for (int call = 0; call < count; ++call) {
        const int first = call * calls.tokens + share(rank);
        ranks_[rank]->dispatch_ffn_combine(
            0, calls.inputs.view(first, rows),
            std::span(results_).subspan(first * hidden_size_, rows * hidden_size_));
      }
    });
    return std::chrono::duration<double>(SlowLink::Clock::now() - started_).count() / count;
  }

  std::vector<ExchangeLog> run_logged(const MoeCalls& calls, int count, bool with_events) {
    for (const auto& rank : ranks_) {
      rank->exchange_log() = {};
      rank->exchange_log().records_events = with_events;
    }
    run(calls, count);
    std::vector<ExchangeLog> logs;
    for (const auto& rank : ranks_) logs.push_back(std::exchange(rank->exchange_log(), {}));
    return logs;
  }

  Report trace(const MoeCalls& calls) {
    constexpr std::array<const char*, kChannels> kCargo = {"control", "rows", "results"};
    const std::vector<ExchangeLog> logs = run_logged(calls, 1, true);
    Report events = Report::array();
    const auto add = [&](const std::string& track, const char* name, const auto& event) {
      using Microseconds = std::chrono::duration<double, std::micro>;
      events.push_back({track, name, Microseconds(event.start - started_).count(),
                        Microseconds(event.end - event.start).count()});
    };
    for (int rank = 0; rank < size(); ++rank) {
      for (const auto& event : logs[rank].events) add(concat("rank ", rank), event.name, event);
    }
    for (const SlowLink::Transfer& transfer : link_.take_transfers()) {
      add(concat("rank ", transfer.from, " link"), kCargo[static_cast<int>(transfer.channel)],
          transfer);
    }
    return events;
  }

 private:
  int size() const { return static_cast<int>(ranks_.size()); }

  int64_t hidden_size_;
  SlowLink link_;
  std::vector<std::unique_ptr<MoeOperator>> ranks_;
  ThreadPool threads_;
  std::vector<float> results_;
  SlowLink::Clock::time_point started_;
};

void check_moe_benchmark(const MoeBenchmarkOptions& benchmark) {
  const auto require = [](const char* name, auto value, int minimum, int largest) {
    if (value >= minimum && value <= largest) return;
    throw PlanError(concat(name, " is ", value, "; it must be from ", minimum, " to ", largest));
  };
  require("hidden_size", benchmark.hidden_size, 1, 1 << 14);
  require("width", benchmark.width, 1, 1 << 14);
  require("shared_width", benchmark.shared_width, 0, 1 << 14);
  require("experts", benchmark.experts, 1, 1 << 12);
  require("top_k", benchmark.top_k, 1, benchmark.experts);
  require("the number of rank counts", std::ssize(benchmark.ranks), 1, 64);
  for (const int ranks : benchmark.ranks) require("ranks", ranks, 1, 64);
  require("link", benchmark.link, 0, 100);
  require("repeat", benchmark.repeat, 1, 1000);
  for (const int tokens : benchmark.tokens) require("tokens", tokens, 1, 1 << 16);
  for (const double skew : benchmark.skew) require("skew", skew, 0, 100);
}

void check_moe_memory(const MoeBenchmarkOptions& benchmark, DType format) {
  int64_t rows = 0;
  for (const int64_t ranks : benchmark.ranks)
    rows += int64_t{benchmark.experts} * benchmark.width + ranks * benchmark.shared_width;
  const int64_t bytes = rows * 3 * benchmark.hidden_size * dtype_bytes(format) * 2;
  if (bytes <= available_memory()) return;
  throw PlanError(concat("the weights of both paths at each rank count need ", format_bytes(bytes),
                         ", but only ", format_bytes(available_memory()), " is free"));
}

double median_of_samples(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

// The rate at which the busiest sender needs `link` times what a call takes with no delay.
double matching_rate(TimedGroup& unfused, const MoeCalls& calls,
                     const std::vector<ExchangeLog>& logs, const MoeBenchmarkOptions& benchmark) {
  int64_t largest = 0;
  for (const auto& log : logs)
    largest = std::max(largest, log.dispatched_bytes + log.returned_bytes);
  if (benchmark.link == 0 || largest == 0) return 0;
  std::vector<double> samples(benchmark.repeat);
  for (double& sample : samples) sample = unfused.run(calls, calls.count);
  return static_cast<double>(largest) / calls.count / (benchmark.link * median_of_samples(samples));
}

double median_ratio(std::vector<double> numerators, const std::vector<double>& denominators) {
  std::ranges::transform(numerators, denominators, numerators.begin(), std::divides());
  return median_of_samples(std::move(numerators));
}

MoeOptions with_path(MoeOptions options, const char* path) {
  options.moe = path;
  return options;
}

// Both paths at one rank count.
class TimedPaths {
 public:
  TimedPaths(int ranks, const MoeOptions& options, const MoeLayerView& layer)
      : ranks_(ranks),
        fused_(ranks, with_path(options, "fused"), layer),
        unfused_(ranks, with_path(options, "unfused"), layer) {}

  // Warms up and sets the link's rate. Returns the results.
  const std::vector<float>& prepare(const MoeCalls& calls, const MoeBenchmarkOptions& benchmark) {
    set_rate(0);
    logs_ = fused_.run_logged(calls, calls.count, false);
    unfused_.run(calls, calls.count);
    if (fused_.results() != unfused_.results()) throw Error("the fused and unfused results differ");
    set_rate(matching_rate(unfused_, calls, logs_, benchmark));
    fused_seconds_.clear();
    unfused_seconds_.clear();
    return fused_.results();
  }

  // Whichever path follows another rank count's is a little slower, so they take it in turns.
  void take_turn(const MoeCalls& calls) {
    const bool fused_first = fused_seconds_.size() % 2 == 0;
    if (fused_first) fused_seconds_.push_back(fused_.run(calls, calls.count));
    unfused_seconds_.push_back(unfused_.run(calls, calls.count));
    if (!fused_first) fused_seconds_.push_back(fused_.run(calls, calls.count));
  }

  Report report(const MoeCalls& calls, const TimedPaths& first, bool with_trace) {
    const auto per_call = [&](int64_t ExchangeLog::*counter) {
      int64_t total = 0;
      for (const ExchangeLog& log : logs_) total += log.*counter;
      return static_cast<double>(total) / calls.count;
    };
    const Plan& plan = fused_.plan();
    const DispatchMode mode = plan.moe->mode_for(ceil_div(calls.tokens, ranks_));
    Report report = {{"ranks", ranks_},
                     {"threads", plan.threads},
                     {"isa", plan.device.isa},
                     {"tokens", calls.tokens},
                     {"expert_format", plan.moe->expert_format},
                     {"dispatch_mode", mode_name(mode)},
                     {"dispatch_dtype", wire_name(plan.moe->wire_for(mode))},
                     {"link_gb_s", rate_ > 0 ? Report(rate_ / 1e9) : Report()},
                     {"fused_ms", 1e3 * median_of_samples(fused_seconds_)},
                     {"unfused_ms", 1e3 * median_of_samples(unfused_seconds_)},
                     {"fused_over_unfused", median_ratio(fused_seconds_, unfused_seconds_)},
                     {"speed", median_ratio(first.fused_seconds_, fused_seconds_)},
                     {"dispatched_rows", per_call(&ExchangeLog::dispatched_rows)},
                     {"dispatched_bytes", per_call(&ExchangeLog::dispatched_bytes)},
                     {"returned_bytes", per_call(&ExchangeLog::returned_bytes)}};
    if (with_trace) {
      report["fused_events"] = fused_.trace(calls);
      report["unfused_events"] = unfused_.trace(calls);
    }
    return report;
  }

 private:
  void set_rate(double rate) {
    rate_ = rate;
    fused_.link().set_rate(rate);
    unfused_.link().set_rate(rate);
  }

  int ranks_;
  TimedGroup fused_;
  TimedGroup unfused_;
  double rate_ = 0;
  std::vector<ExchangeLog> logs_;
  std::vector<double> fused_seconds_;
  std::vector<double> unfused_seconds_;
};

void time_by_turns(std::deque<TimedPaths>& groups, const MoeCalls& calls,
                   const MoeBenchmarkOptions& benchmark) {
  const std::vector<float>& results = groups.front().prepare(calls, benchmark);
  for (size_t other = 1; other < groups.size(); ++other) {
    if (groups[other].prepare(calls, benchmark) != results)
      throw Error("the results differ between rank counts");
  }
  for (int turn = 0; turn < benchmark.repeat; ++turn) {
    for (TimedPaths& group : groups) group.take_turn(calls);
  }
}

}  // namespace

std::string run_moe_benchmark(const MoeBenchmarkOptions& benchmark, const MoeOptions& options) {
  constexpr int kMinTimedTokens = 64;
  check_moe_benchmark(benchmark);
  const DType format = options.quantize == "w8a8" ? DType::kInt8 : DType::kBf16;
  check_moe_memory(benchmark, format);
  const MoeSpec spec{benchmark.experts, benchmark.top_k, benchmark.width, benchmark.shared_width};
  const RandomExperts experts(spec, benchmark.hidden_size, format);
  std::deque<TimedPaths> groups;
  for (const int ranks : benchmark.ranks) groups.emplace_back(ranks, options, experts.view());

  Report reports = Report::array();
  for (const double skew : benchmark.skew) {
    for (const int tokens : benchmark.tokens) {
      const int count = ceil_div(kMinTimedTokens, tokens);
      const MoeCalls calls{tokens, count, {spec, benchmark.hidden_size, tokens * count, skew}};
      time_by_turns(groups, calls, benchmark);
      for (TimedPaths& group : groups) {
        reports.push_back(group.report(calls, groups.front(), benchmark.trace));
        reports.back()["skew"] = skew;
      }
    }
  }
  return reports.dump();
}

}  // namespace sluice
