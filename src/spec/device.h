#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "sluice/options.h"
#include "spec/dispatch.h"
#include "spec/model_spec.h"
#include "spec/step.h"

namespace sluice {

inline constexpr std::string_view kHostDevice = "cpu";

inline constexpr int kAnySize = INT32_MAX;

// How a kind of device moves tokens between ranks. Every device carries BF16 rows in both modes.
struct ExchangeProfile {
  int max_ranks = 1;
  int max_fused_ranks = 0;  // 0: it has no fused operator
  int min_unfused_ranks = 1;
  bool unfused_takes_bf16 = true;     // if not, it too carries only what its experts take
  bool fuses_through_memory = false;  // so only between ranks that reach each other's
  bool fuses_any_wire = false;  // if not, the fused operator carries only what its experts take
  bool fuses_mixed_experts = false;  // whether its experts may differ in format
  bool decodes_rows = false;         // whether every wire format can be decoded on arrival
  // The most ranks between which each mode carries INT8 rows.
  int max_normal_int8_ranks = 0;
  int max_low_latency_int8_ranks = 0;
  int low_latency_rows = 0;  // `auto` takes low latency up to this many tokens on a rank
  bool sends_counts = true;  // if not, normal mode uses fixed slots too

  // Of a rank's memory, for steps of up to `max_rows` on each.
  int64_t (*buffer_bytes)(const ModelSpec& spec, const MoePlan& moe, int ranks,
                          int max_rows) = nullptr;

  bool has_fused = true;  // whether this installation has it, and it works
  const char* install_hint = "";
  // Narrows a plan for several ranks to what the operators take for this model. Throws PlanError.
  std::function<void(const ModelSpec&, const EngineOptions&, MoePlan&, Reasons&)> fit = {};
};

// All that the planner knows of a kind of device: data and pure functions, which its back end
// supplies even where the device is absent.
struct DeviceProfile {
  std::string name;
  std::string label = name;               // for messages: with the chip, where chips differ
  bool uses_host_memory = false;          // so its ranks share memory, and its work is not queued
  std::string fallback = "--device cpu";  // what runs a model that it cannot
  std::string visibility_hint = {};       // the variable that hides devices from a process
  std::vector<DType> weight_formats;      // those that its matrix kernels take
  bool rotates_inputs = false;            // whether they obey `Weight::rotation`
  DType kv_dtype = DType::kBf16;
  DType conv_dtype = DType::kF32;
  int activation_bytes = 4;  // per value between ops
  int default_batched_tokens = 0;
  int default_sequences = 0;
  int default_inter_token_ms = 100;

  // The largest model that its kernels take.
  int max_head_dim = kAnySize;
  int max_delta_key_dim = kAnySize;
  int max_conv_width = kAnySize;
  int max_experts = kAnySize;
  int max_top_k = kAnySize;
  int max_hidden_size = kAnySize;
  int max_row_width = kAnySize;   // of attention's projection, and of any matrix's input
  bool mixes_gate_and_up = true;  // whether one expert's gate and up may differ in format
  bool mixes_experts = true;      // whether one layer's routed experts may
  int max_delta_value_dim = kAnySize;
  int max_heads = kAnySize;  // of either mixer
  int max_heads_per_kv = kAnySize;
  int min_conv_width = 1;

  // Whether its ops are chains of a vendor's operators, each of which rounds to 16 bits.
  bool chains_operators = false;

  // See ExecutionPlan.
  bool records_graphs = false;
  bool overlaps_launches = false;
  bool runs_ahead = false;  // it takes kPendingToken

  // Memory beyond the model's own sizes.
  int min_head_dim = 0;       // if not 0, heads are stored at a power of two from this up
  int head_dim_granule = 1;   // or else at a multiple of this
  int value_dim_granule = 1;  // and their values, further, at a multiple of this
  int page_tokens = kPageTokens;
  int weight_row_granule = 1;   // matrices are stored with a multiple of this many rows,
  int weight_line_bytes = 0;    // each, if not 0, of a multiple of this many bytes
  int expert_granule = 1;       // both sides of an expert's matrices are multiples of this
  int min_delta_key_dim = 1;    // states are stored with at least this many rows,
  int delta_value_granule = 1;  // and a multiple of this many columns
  int stored_conv_width = 1;    // a convolution's history is stored as if it were this wide
  int spare_state_slots = 0;    // kept beside those that the plan hands out,
  int min_state_slots = 0;      // and at least this many in all
  int expert_value_bytes = 0;   // per value between an expert's two GEMMs, for a whole step
  int64_t runtime_bytes = 0;
  bool stacks_experts_alike = false;  // each rank has room for as many as the layer's fullest
  // Set where kernels have layouts of their own: the size of one key head's whole state, and of
  // what the mixers keep between their stages.
  size_t (*delta_state_floats)(const DeltaSpec& spec) = nullptr;
  std::function<int64_t(const ModelSpec& spec, int max_model_len, int max_rows, int threads)>
      mixer_workspace_bytes = {};

  ExchangeProfile exchange;
  // Whether a rank can go on with a new process in another's place. If not, all load again.
  bool outlives_peers = false;

  std::set<std::string_view> optional_ops = {};  // those that it has; see ModelSpec
  size_t (*indexer_page_bytes)(const IndexerSpec& spec) = nullptr;

  bool takes(DType format) const;
  // BF16 if its kernels take that, or else F16.
  DType half_dtype() const;
  int stored_head_dim(int head_dim) const;
};

// One device, as found on this machine or as imagined for a plan.
struct Device {
  DeviceProfile profile;
  std::string isa;  // the kernels that will run
  std::string reason;
  int host_cpus = 1;
  int64_t available_bytes = 0;
  int64_t total_bytes = 0;      // free or not
  std::string cannot_run = {};  // why not, if it can only be planned for
  std::string choice = "as requested";
  // The ranks that share `host_cpus` and, on the CPU, the memory. 0: all of them. Each rank has an
  // accelerator to itself.
  int sharing_ranks = 0;
  int numa_nodes = 1;         // over which `host_cpus` lie evenly, if the host is the device
  bool query_failed = false;  // so `profile` is the least that its kind has
  int index = 0;              // among the accelerators that the process sees
  int visible = kAnySize;     // how many it sees
  bool shares_memory = true;  // with every other rank's accelerator
  // Where what works is found by trial: what passed, the same in words, and what the user must
  // know.
  std::set<std::string> features = {};
  std::string operators = {};
  std::vector<std::string> warnings = {};
  bool has_rank_trial = false;  // `shares_memory` holds only once `run_rank_trial` has left it so
  // Of a device that is only assumed: what NAME:MODEL may call it, and its maker's bandwidth.
  std::vector<std::string> models = {};
  int64_t bytes_per_second = 0;
  std::string refusal = {};                 // why sluice would not run on it
  std::shared_ptr<const Device> host = {};  // the CPU beside an accelerator
};

}  // namespace sluice
