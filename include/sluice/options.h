#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sluice {

using Token = int32_t;

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

// How to run a model. The plan chooses whatever is left unset, and says why.
struct EngineOptions {
  std::string device = "auto";
  std::optional<int> threads;               // per rank
  std::string quantize = "none";            // as stored; or "w8a8", "w4a8", converted on loading
  std::optional<std::string> cache_memory;  // for KV pages and states, such as "8GiB"
  std::optional<int> max_model_len;         // prompt plus output, in tokens
  std::optional<int> max_num_seqs;          // sequences that run at once; more wait their turn
  std::optional<int> max_num_batched_tokens;
  bool enable_prefix_caching = true;
  // While interactive requests decode, steps take only as much of other prompts as fits in this
  // time. 0 is no limit.
  std::optional<int> inter_token_latency_ms;
  std::optional<int> max_queued_requests;  // beyond those that can run; unset is no limit
  // The most tokens to draft ahead, by the checkpoint's MTP head and by prompt lookup. It changes
  // only the speed. Unset, it is 4 if there is such a head; 0 is off.
  std::optional<int> num_speculative_tokens;

  // Ranks. `cache_memory` above is each rank's, and the limits are those of each `tp_size` ranks.
  std::optional<int> ep_size;          // all ranks, over which the experts are spread
  std::optional<int> tp_size;          // those that share a sequence; alone, it also sets `ep_size`
  std::string moe = "auto";            // or "fused", "unfused"
  std::string dispatch_mode = "auto";  // or "normal", "low_latency"
  std::string dispatch_dtype = "auto";          // or "bf16", "int8", "fp8", "mxfp8", "mxfp4"
  std::optional<std::string> expert_placement;  // a file that says which rank holds which experts

  // A JSON object, whose settings replace those of config.json.
  std::optional<std::string> hf_overrides;
  // The share of a device's memory that the engine may fill: above 0, and at most 1.
  std::optional<double> gpu_memory_utilization;

  // Where a device can, it replays short steps as graphs, starts a kernel before the one ahead of
  // it has ended, and is given the next step while one runs. Each changes only the speed.
  bool enforce_eager = false;  // no graphs
  bool overlap_launches = true;
  bool async_scheduling = true;
  // If false, an Ascend NPU runs only CANN's operators, and does not even try sluice's kernels.
  bool custom_kernels = true;

  bool language_model_only = false;     // leaves the vision tower out
  std::optional<int> max_image_pixels;  // of one image, as the tower takes it

  // A folder in which cached prefixes outlive the engine, and the most that they take there.
  std::optional<std::string> cache_dir;
  std::optional<std::string> cache_dir_size;  // 20GiB unless set
  // Where the routed experts run: "cpu", "same" as `device`, or with "auto" on the CPU only if the
  // model does not fit the device.
  std::string expert_device = "auto";
  // Memory for each rank's routed experts on the CPU, such as "8GiB", or "all". The others are read
  // from the checkpoint as they are needed. Unset, it is all of them if they fit.
  std::optional<std::string> expert_memory;
  // Where a model's n-gram table is kept: "disk", "memory", or with "auto" memory if it is
  // plentiful.
  std::string ngram_table = "auto";

  // Only for plans: they describe a device that is not this machine's.
  std::optional<std::string> device_memory;     // such as "256GiB"
  std::optional<std::string> device_bandwidth;  // in a second, such as "400GB"
};

inline constexpr int kMaxLogprobs = 20;
inline constexpr int kMaxDrafts = 16;

// How to choose tokens. Unset fields take the checkpoint's defaults.
struct SamplingParams {
  std::optional<float> temperature;  // 0 is greedy
  std::optional<int> top_k;          // 0 or -1 keeps every token
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;  // on the tokens of the prompt and the output
  std::optional<float> presence_penalty;    // on the tokens of the output
  std::optional<float> frequency_penalty;   // on the tokens of the output
  std::optional<uint64_t> seed;             // unset: random
  std::optional<int> max_tokens;            // 0 only computes the prompt
  std::vector<Token> stop_token_ids;        // besides the checkpoint's end-of-sequence tokens
  bool ignore_eos = false;
  std::map<Token, float> logit_bias;  // from -100 to 100
  // Set these to get each token's logprob and this many alternatives, from the model's raw logits.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  int min_tokens = 0;  // before any stop token, unless a grammar allows nothing else
};

}  // namespace sluice
