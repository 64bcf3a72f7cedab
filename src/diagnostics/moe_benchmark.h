#pragma once

#include <string>
#include <vector>

#include "sluice/moe.h"

namespace sluice {

struct MoeBenchmarkOptions {
  // One layer of Qwen3.5-35B-A3B.
  int hidden_size = 2048;
  int width = 512;
  int shared_width = 512;
  int experts = 256;
  int top_k = 8;

  std::vector<int> ranks{1, 2};               // threads of this process, over shared memory
  std::vector<int> tokens{1, 16, 512, 4096};  // on all ranks together
  std::vector<double> skew{0};                // see RandomTokens
  double link = 0;  // slows the link until transfers take this many times as long as the compute
  int repeat = 5;   // the median is reported
  bool trace = false;
};

// Times the fused and unfused paths of every rank count by turns on the same tokens, and throws
// unless all give the same bits. Returns a JSON array with an object for each skew, token count and
// rank count:
//   ranks, threads, isa, tokens, skew, expert_format, dispatch_mode, dispatch_dtype, link_gb_s,
//   fused_ms, unfused_ms; the medians, over the turns, of fused_over_unfused and of speed, which is
//   the fused path's over that of the first rank count; dispatched_rows, dispatched_bytes and
//   returned_bytes, of all ranks in a mean call; and with `trace`, for each PATH, PATH_events:
//   [track, name, start_us, duration_us].
std::string run_moe_benchmark(const MoeBenchmarkOptions& benchmark, const MoeOptions& options);

}  // namespace sluice
