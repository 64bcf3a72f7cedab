#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "sluice/engine.h"

namespace sluice {

struct BenchmarkOptions {
  std::filesystem::path model;      // a checkpoint, or empty to use `shape`
  std::string shape;                // a built-in model with random weights
  std::optional<int> layers;        // of the shape
  int prefill = 512;                // tokens of the timed prompt; 0 skips it
  int decode = 64;                  // timed steps; 0 skips them
  int depth = 0;                    // tokens of context before the first timed decode step
  int batch = 1;                    // sequences that decode together
  int repeat = 3;                   // the median run is reported
  std::optional<int> fixed_drafts;  // in every step, whatever they gain
  bool profile = false;
  bool predict = false;  // runs decode's tasks on one core, and predicts its time on `threads`
};

// Times the production step loop, then probes the device's limits. The model is loaded once, as
// the first of `benchmarks` describes it. Returns a JSON object for each:
//   device, isa, ep_size, tp_size, threads, expert_format, layers, experts, prefill, decode, depth,
//   batch, load_s, weight_bytes, peak_rss_bytes, bandwidth_gb_s, int8_gop_s, float_gflop_s,
// and for each PHASE of prefill and decode (null if skipped):
//   PHASE_tok_s, PHASE_limit_tok_s, PHASE_share_of_limit (0 to 1),
//   PHASE_experts_hit (the mean per MoE layer and step; null for a dense model),
//   and with `profile`, PHASE_profile: for each op, its seconds, share_of_time and share_of_limit.
// With `predict`, decode_prediction has barriers_per_step, barrier_us, serial_ms, step_ms and
// speed_up.
std::vector<std::string> run_benchmarks(const std::vector<BenchmarkOptions>& benchmarks,
                                        const EngineOptions& options,
                                        const LoadProgress& progress = {});

}  // namespace sluice
