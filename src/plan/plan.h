#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "sluice/options.h"
#include "spec/device.h"
#include "spec/dispatch.h"

namespace sluice {

// How one weight is computed. See `Weight::format` and `Weight::rotation`.
struct TensorPlan {
  DType format = DType::kBf16;
  int rotation = 0;
};

// `tensors` are in the order in which these weights visit themselves.
template <typename Weights>
void assign_formats(const std::vector<TensorPlan>& tensors, Weights& weights) {
  size_t index = 0;
  weights.update_each([&](Weight& weight) {
    weight.format = tensors.at(index).format;
    weight.rotation = tensors.at(index++).rotation;
  });
}

// A summary of the weights of one role that are stored and computed alike.
struct ModulePlan {
  Role role = Role::kVector;
  DType stored = DType::kBf16;
  std::string_view stored_name;  // ggml's, for its blocks
  bool stored_rotated = false;
  DType computed = DType::kBf16;
  int rotation = 0;  // the largest `Weight::rotation` among them
  std::string_view remark;
  int64_t matrices = 0;
  int64_t parameters = 0;
  int64_t bytes = 0;       // resident
  int64_t ggml_bytes = 0;  // in the file, for its blocks
};

struct SpeculationPlan {
  int tokens = 0;         // the most drafts of a sequence in a step; 0 is off
  int forced_tokens = 0;  // the same for those that a grammar forces
  bool adapts = true;
  bool uses_head = false;  // if not, prompt lookup. The rest describes the MTP head.
  std::vector<TensorPlan> tensors;
  Placement placement;
  std::optional<TensorPlan> output_head;  // its cheaper copy of the model's, if it has one

  // That copy, or a weight that is not present.
  Weight output_head_of(const ModelWeights& weights) const;
};

// What keeps a device from waiting for the host.
struct ExecutionPlan {
  bool graphs = false;            // short steps are recorded and replayed
  bool overlap_launches = false;  // a kernel may start before the one ahead of it has ended
  bool async_scheduling = false;  // a decode step is queued while the one before it runs
};

struct StatePlan {
  DType kv_dtype = DType::kBf16;
  DType conv_dtype = DType::kF32;
  DType recurrent_dtype = DType::kF32;
};

// The most that a group's steps and caches hold. Back ends size all their memory from this.
struct Limits {
  int max_model_len = 0;
  int max_sequences = 0;
  int max_batched_tokens = 0;
  int max_outputs = 0;  // rows of logits per step
  int kv_pages = 0;
  int state_slots = 0;    // those that running sequences leave free hold snapshots
  bool has_state = true;  // false if the model has only attention
  int draft_slots = 0;    // of the state slots, those that drafts may use to roll back
  bool caches_prefixes = false;
  int cache_lookahead = 0;  // later tokens that a position's keys depend on: 1 with an MTP head
  int previous_tokens = 0;  // earlier tokens that a step must know of, for n-grams
  int inter_token_ms = 0;   // 0: prompts take whole steps, even beside decoding
  int page_tokens = kPageTokens;

  int full_length_sequences() const {
    return std::min(max_sequences, kv_pages / ((std::max(max_model_len, 1) - 1) / page_tokens + 1));
  }
};

// The vision tower, which rank 0 runs on a back end of its own.
struct VisionPlan {
  VisionSpec spec;  // with the range of pixels that will be taken
  std::vector<TensorPlan> tensors;
  Limits limits;  // in patches

  int max_tokens() const { return spec.max_pixels / spec.pixels_per_token(); }  // of one image
};

// The n-gram tables of all PLE layers. Every rank looks up the rows that it needs.
struct NgramTablePlan {
  int64_t parameters = 0;
  int64_t bytes = 0;  // that it takes if it is in memory
  bool in_memory = false;
};

// Where the routed experts are, if not all in the device's memory.
struct OffloadPlan {
  bool on_cpu = false;     // beside an accelerator, and with their routers
  int cached_experts = 0;  // of each layer on a rank, the rest being on disk; 0 is all of them
  int64_t host_bytes = 0;  // with `on_cpu`: the experts and their working memory
  // From the disk, if tokens are routed evenly.
  int64_t read_bytes_per_token = 0;
  int64_t read_bytes_per_chunk = 0;
};

// What may wait in memory to be written to `cache_dir`, besides one more entry.
inline constexpr int64_t kDiskQueueBytes = 128 << 20;
// What a restore reads ahead from it, besides one more entry.
inline constexpr int64_t kDiskReadBytes = 32 << 20;

// Of the rank that needs the most.
struct MemoryPlan {
  int64_t weight_bytes = 0;
  int64_t kv_cache_bytes = 0;
  int64_t state_bytes = 0;
  int64_t activation_bytes = 0;
  int64_t exchange_bytes = 0;
  int64_t vision_bytes = 0;  // the tower's weights and working memory, over `sharing_ranks`
  int sharing_ranks = 1;     // that take this much from the device's `available_bytes`

  int64_t total_bytes() const {
    return weight_bytes + kv_cache_bytes + state_bytes + activation_bytes + exchange_bytes +
           vision_bytes;
  }
};

// Every choice about how a model runs. No other code makes these.
struct Plan {
  std::string model_type;
  int layers = 0;
  int vocab_size = 0;
  bool estimate = false;
  bool fits = true;  // only an estimate can be of a model that does not; a warning then says why
  Device device;
  int ranks = 1;
  int tp_size = 1;                  // consecutive ranks that form a group, which owns sequences
  int threads = 1;                  // per rank
  std::vector<TensorPlan> tensors;  // of the whole model
  std::vector<ModulePlan> modules;
  std::optional<MoePlan> moe;
  SpeculationPlan speculation;
  std::optional<VisionPlan> vision;
  NgramTablePlan ngram_table;
  OffloadPlan offload;
  int64_t disk_cache_bytes = 0;  // the most in `cache_dir`
  ExecutionPlan execution;
  StatePlan state;
  Limits limits;
  MemoryPlan memory;
  int64_t bytes_per_token = 0;  // of weights, that decoding one sequence reads from one memory
  SamplingParams sampling;      // for what a request leaves unset
  Reasons reasons;
  std::vector<std::string> warnings;

  const Device& expert_device() const { return offload.on_cpu ? *device.host : device; }
  const DeviceProfile& profile_for(Role role) const {
    return (role == Role::kExperts || role == Role::kRouter ? expert_device() : device).profile;
  }
  int groups() const { return ranks / tp_size; }
  // One for each MoE layer.
  std::span<const Placement> placements() const {
    return moe ? std::span(moe->placements) : std::span<const Placement>();
  }
  std::string json() const;
};

// A pure function, but for reading `expert_placement`. Throws PlanError, with what would work, if
// the request is impossible.
Plan make_plan(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options);

// The same, except that a model too large for the device is planned as if memory had no limit.
Plan make_estimate(const Checkpoint& checkpoint, Device device, const EngineOptions& options);

// Enough of a plan to make a back end and run single ops on it.
Plan plan_without_model(const Device& device, const EngineOptions& options, const Limits& limits);

// For the operator on its own: one layer, whose routed experts are computed in `expert_formats`.
// `ranks` takes the place of `ep_size`.
MoePlan plan_moe_operator(const Device& device, const std::set<DType>& expert_formats, int experts,
                          int ranks, const EngineOptions& options);

}  // namespace sluice
