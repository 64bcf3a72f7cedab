#include "plan/sizing.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/text.h"
#include "checkpoint/read_ahead.h"
#include "plan/stored_sizes.h"
#include "sluice/error.h"
#include "spec/step.h"

namespace sluice {
namespace {

constexpr int kMaxSequences = 4096;
constexpr int kMaxBatchedTokens = 65536;
constexpr int64_t kMaxPages = 1 << 24;
constexpr int kScoringRows = 128;      // rows of logits per step when a whole prompt is scored
constexpr int kTypicalContext = 4096;  // what each running sequence is given by default
// By default. A turn of a conversation leaves two or three.
constexpr int kSnapshotsPerSequence = 4;
constexpr int kMaxSnapshots = 2048;
constexpr int kMaxDraftingSequences = 16;
constexpr int64_t kMaxCachedPages = 1 << 18;
// Each step of a prompt reads all experts that are on disk. Beside experts on the CPU, longer steps
// would only take the device's memory.
constexpr int kOffloadedBatchedTokens = 2048;
constexpr int kSequencesBesideDisk = 4;        // their states take memory from the experts
constexpr int kShortestContext = 256;          // a default context is not cut below this to fit
constexpr int64_t kHeadroomBytes = 256 << 20;  // the program, its tokenizer and loading buffers
constexpr int64_t kWorkerBytes = 64 << 20;     // the same for each further rank, with no tokenizer

int checked(const char* name, std::optional<int> value, int fallback, int highest, int lowest = 1) {
  if (value && (*value < lowest || *value > highest)) {
    throw PlanError(concat(name, " is ", *value, "; it must be from ", lowest, " to ", highest));
  }
  return value.value_or(fallback);
}

int64_t activation_bytes(const ModelSpec& spec, const Plan& plan) {
  const DeviceProfile& device = plan.device.profile;
  const Limits& limits = plan.limits;
  const int64_t hidden = spec.hidden_size;
  const int64_t projected = spec.widest_projection();
  const int64_t mixed = spec.widest_branch();
  // The residual and its norm, a projection, a mixer's output, and a matrix's encoded input.
  const int64_t dense =
      (2 * hidden + projected + mixed + std::max<int64_t>(spec.residual_width(), mixed)) *
      device.activation_bytes;
  const int64_t expert_values = std::max(spec.moe.width, spec.moe.shared_width);
  const int64_t per_expert =
      hidden * dtype_bytes(DType::kBf16) + expert_values * device.expert_value_bytes;
  const int64_t moe = plan.offload.on_cpu
                          ? 0
                          : spec.moe.active_experts() * per_expert + int64_t{spec.moe.experts} * 4;
  // The streams and their mix, and each PLE layer's embeddings.
  const int64_t streams = spec.hyper.streams > 0 ? (spec.hyper.width() + hidden) * 4 : 0;
  const int64_t ngrams = int64_t{spec.ple_layers()} * spec.ple.embed_dim * 4;
  const int64_t draft =
      plan.speculation.uses_head ? (hidden + spec.residual_width()) * 4 + streams : 0;
  // Logprobs are taken from a copy of the logits on the host.
  const int64_t logits = int64_t{spec.vocab_size} * (device.uses_host_memory ? 2 : 1);
  const int64_t mixers = device.mixer_workspace_bytes
                             ? device.mixer_workspace_bytes(spec, limits.max_model_len,
                                                            limits.max_batched_tokens, plan.threads)
                             : 0;
  return device.runtime_bytes + mixers +
         limits.max_batched_tokens * (dense + moe + streams + ngrams + draft) +
         limits.max_outputs * (logits + hidden) * 4;
}

int64_t exchange_bytes(const ModelSpec& spec, const Plan& plan) {
  const int rows = plan.limits.max_batched_tokens;
  int64_t bytes = 0;
  if (plan.ranks > 1 && plan.moe)
    bytes += plan.device.profile.exchange.buffer_bytes(spec, *plan.moe, plan.ranks, rows);
  if (plan.tp_size == 1) return bytes;
  // The buffers of model/tensor_parallel.h.
  const int64_t row_values = int64_t{5} * spec.hidden_size + spec.widest_branch();
  return bytes + 4 * (rows * row_values +
                      int64_t{plan.limits.max_outputs} * spec.vocab_size / plan.tp_size);
}

int ranks_sharing_memory(const Plan& plan) {
  if (!plan.device.profile.uses_host_memory) return 1;
  return plan.device.sharing_ranks > 0 ? plan.device.sharing_ranks : plan.ranks;
}

class Sizer {
 public:
  Sizer(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan)
      : checkpoint_(checkpoint),
        spec_(checkpoint.spec),
        options_(options),
        plan_(plan),
        limits_(plan.limits),
        page_bytes_(stored_page_bytes(spec_, plan)),
        slot_bytes_(stored_slot_bytes(spec_, plan)) {}

  void run() {
    read_options();
    plan_.memory.sharing_ranks = ranks_sharing_memory(plan_);
    plan_.memory.weight_bytes = stored_weight_bytes(checkpoint_, plan_);
    plan_.memory.exchange_bytes = exchange_bytes(spec_, plan_);
    plan_.memory.activation_bytes = activation_bytes(spec_, plan_);
    if (plan_.offload.cached_experts > 0 && !plan_.offload.on_cpu)
      plan_.memory.activation_bytes += ReadAhead::kRingBytes;
    if (plan_.disk_cache_bytes > 0 && plan_.device.profile.uses_host_memory) {
      plan_.memory.activation_bytes += (kDiskQueueBytes + kDiskReadBytes * plan_.groups() +
                                        2 * (slot_bytes_ + page_bytes_) * plan_.tp_size) /
                                       plan_.memory.sharing_ranks;
    }
    plan_.memory.vision_bytes =
        stored_vision_bytes(checkpoint_, plan_) / plan_.memory.sharing_ranks;
    fill(cache_budget());
    plan_.memory.kv_cache_bytes = limits_.kv_pages * page_bytes_;
    plan_.memory.state_bytes = state_bytes(limits_.state_slots);
    if (plan_.ranks > 1) {
      plan_.reasons["memory.weight_bytes"] =
          plan_.tp_size > 1 ? "a rank holds its own experts and its share of the other weights"
                            : "a rank holds its own experts and every other weight";
      plan_.reasons["memory.total_bytes"] = "for each rank; the limits are for each tp_size ranks";
    }
  }

 private:
  void read_options() {
    const DeviceProfile& device = plan_.device.profile;
    if (options_.max_model_len > spec_.max_positions) {
      throw PlanError(concat("max_model_len is ", *options_.max_model_len,
                             ", but the model's context is ", spec_.max_positions, " tokens"));
    }
    limits_.max_model_len =
        checked("max_model_len", options_.max_model_len, spec_.max_positions, spec_.max_positions);
    limits_.max_sequences = checked(
        "max_num_seqs", options_.max_num_seqs,
        shares_with_experts() ? kSequencesBesideDisk : device.default_sequences, kMaxSequences);
    const bool offloads = plan_.offload.on_cpu || plan_.offload.cached_experts > 0;
    limits_.max_batched_tokens = checked(
        "max_num_batched_tokens", options_.max_num_batched_tokens,
        offloads ? kOffloadedBatchedTokens : device.default_batched_tokens, kMaxBatchedTokens,
        /*lowest=*/device.exchange.fuses_through_memory ? plan_.ranks : 1);
    limits_.max_outputs =
        std::min(std::max(limits_.max_sequences, kScoringRows), limits_.max_batched_tokens);

    const std::string by_default =
        concat("the default for ", device.name, offloads ? " with offloaded experts" : "");
    explain("max_model_len", options_.max_model_len ? "as requested" : "the model's whole context");
    explain("max_num_seqs", options_.max_num_seqs ? "as requested" : by_default);
    explain("max_num_batched_tokens",
            options_.max_num_batched_tokens ? "as requested" : by_default);

    limits_.has_state = slot_bytes_ > 0;
    limits_.draft_slots = limits_.has_state ? plan_.speculation.tokens : 0;
    limits_.caches_prefixes = options_.enable_prefix_caching;
    limits_.cache_lookahead = plan_.speculation.uses_head ? 1 : 0;
    limits_.previous_tokens = std::max(0, spec_.ple.ngram_size - 1);
    limits_.inter_token_ms = checked("inter_token_latency_ms", options_.inter_token_latency_ms,
                                     device.default_inter_token_ms, 3'600'000, /*lowest=*/0);
    explain("inter_token_latency_ms",
            options_.inter_token_latency_ms ? "as requested" : by_default);
    checked("max_queued_requests", options_.max_queued_requests, 0, 1'000'000, /*lowest=*/0);
    const double utilization = options_.gpu_memory_utilization.value_or(1);
    const bool is_a_share = utilization > 0 && utilization <= 1;  // false for NaN
    if (!is_a_share) {
      throw PlanError(
          concat("gpu_memory_utilization is ", utilization, "; it must be above 0 and at most 1"));
    }
  }

  void explain(const char* limit, const std::string& reason) {
    plan_.reasons[concat("limits.", limit)] = reason;
  }

  int64_t pages_for(int64_t tokens) const { return ceil_div<int64_t>(tokens, limits_.page_tokens); }

  int64_t min_kv_bytes() const {
    const int context =
        options_.max_model_len.value_or(std::min(limits_.max_model_len, kShortestContext));
    return pages_for(context) * page_bytes_;
  }

  int64_t state_bytes(int slots) const {
    const DeviceProfile& device = plan_.device.profile;
    return std::max(slots + device.spare_state_slots, device.min_state_slots) * slot_bytes_;
  }

  int min_slots() const { return options_.max_num_seqs.value_or(1) + limits_.draft_slots; }
  int64_t min_state_bytes() const { return state_bytes(min_slots()); }

  // An estimate that pretends to have more memory than the device has is not held to a share of it.
  bool obeys_utilization() const {
    return options_.gpu_memory_utilization && !options_.cache_memory &&
           plan_.device.available_bytes <= plan_.device.total_bytes;
  }

  // Whether the experts' cache gets what these caches leave.
  bool shares_with_experts() const {
    return plan_.offload.cached_experts > 0 && !plan_.offload.on_cpu && !options_.expert_memory;
  }

  // If the user has said how much the caches get, they grow to that.
  bool fills_budget() const { return options_.cache_memory || obeys_utilization(); }

  int64_t working_bytes() const {
    const MemoryPlan& memory = plan_.memory;
    const int64_t headroom = kHeadroomBytes + (memory.sharing_ranks - 1) * kWorkerBytes;
    return memory.activation_bytes + memory.exchange_bytes + memory.vision_bytes +
           headroom / memory.sharing_ranks;
  }

  // The most that a rank's caches may take.
  int64_t cache_budget() {
    const int64_t share = plan_.device.available_bytes / plan_.memory.sharing_ranks;
    const int64_t room = share - plan_.memory.weight_bytes - working_bytes();
    const int64_t minimum = min_kv_bytes() + min_state_bytes();
    if (!options_.cache_memory) {
      if (minimum > room) refuse_for_memory(minimum, room);
      const int64_t budget = std::max(minimum, shares_with_experts() ? room / 6 : room - room / 10);
      return obeys_utilization() ? within_utilization(budget, minimum) : budget;
    }
    if (options_.gpu_memory_utilization)
      plan_.reasons["memory.available_bytes"] = "cache_memory overrides gpu_memory_utilization";
    const std::optional<int64_t> asked = parse_bytes(*options_.cache_memory);
    if (!asked) {
      throw PlanError(concat("cache_memory is \"", *options_.cache_memory,
                             "\"; expected a size such as 8GiB or 500MB"));
    }
    if (*asked < minimum) {
      throw PlanError(concat("cache_memory is ", format_bytes(*asked), ", but the KV cache needs ",
                             format_bytes(min_kv_bytes()), " and the recurrent state ",
                             format_bytes(min_state_bytes()),
                             "; raise it, or lower max_model_len or max_num_seqs"));
    }
    if (*asked > room) refuse_for_memory(*asked, room);
    return *asked;
  }

  int64_t within_utilization(int64_t budget, int64_t minimum) {
    const double utilization = options_.gpu_memory_utilization.value_or(1);
    const int64_t total = plan_.device.total_bytes;
    const int sharing = plan_.memory.sharing_ranks;
    const auto allowed = static_cast<int64_t>(utilization * static_cast<double>(total));
    const int64_t besides_caches = plan_.memory.weight_bytes + working_bytes();
    const int64_t room = allowed / sharing - besides_caches;
    const std::string share = concat("gpu_memory_utilization of ", utilization, " allows ",
                                     format_bytes(allowed), " of ", format_bytes(total));
    if (room < minimum) {
      const int64_t needed = (besides_caches + minimum) * sharing;
      throw MemoryShortfall(
          concat("not enough memory: the model needs ", format_bytes(needed), ", and ", share));
    }
    plan_.reasons["memory.available_bytes"] =
        share + (room <= budget ? ", for weights, working memory and caches together"
                                : ", but the plan keeps a margin within what is free");
    return std::min(room, budget);
  }

  [[noreturn]] void refuse_for_memory(int64_t caches, int64_t room) const {
    const MemoryPlan& memory = plan_.memory;
    const int64_t available = plan_.device.available_bytes;
    const int sharing = memory.sharing_ranks;
    const int64_t shortfall = (caches - room) * sharing;
    const std::string each = sharing > 1 ? concat("on each of ", sharing, " ranks, ") : "";
    throw MemoryShortfall(concat(
        "not enough memory: the model needs ", format_bytes(available + shortfall), " (", each,
        "weights ", format_bytes(memory.weight_bytes), ", caches ", format_bytes(caches),
        ", working memory ", format_bytes(working_bytes()), ") and ", format_bytes(available),
        " is available, which is ", format_bytes(shortfall), " short"));
  }

  // Snapshots get up to a third of what the running sequences' states leave.
  int snapshots_within(int64_t budget) {
    if (!limits_.caches_prefixes || !limits_.has_state) {
      explain("state_snapshots",
              limits_.has_state ? "prefix caching is off" : "the model has no recurrent state");
      return 0;
    }
    const int usual = std::min(kSnapshotsPerSequence * (limits_.max_sequences + 1), kMaxSnapshots);
    const int wanted = fills_budget() ? kMaxSnapshots : usual;
    const int64_t fitting = std::min(budget / 3, budget - min_kv_bytes()) / slot_bytes_;
    explain("state_snapshots",
            concat("places where the prefix cache can resume, at ", format_bytes(slot_bytes_),
                   " each: ",
                   fitting < wanted ? "a third of the caches' memory" : "a few for each sequence"));
    return static_cast<int>(std::min<int64_t>(wanted, fitting));
  }

  // One sequence can always draft. A quarter of what is left lets more do so at once.
  void widen_drafts_within(int64_t budget) {
    if (limits_.draft_slots == 0) return;
    const int64_t fitting = (budget - min_kv_bytes()) / 4 / slot_bytes_ / limits_.draft_slots;
    limits_.draft_slots *= static_cast<int>(
        std::min<int64_t>({1 + fitting, limits_.max_sequences, kMaxDraftingSequences}));
  }

  // Shares the budget between state slots and KV pages.
  void fill(int64_t whole_budget) {
    // The slots that a device keeps for itself are never more than with the fewest others.
    const int64_t budget = whole_budget - (min_state_bytes() - min_slots() * slot_bytes_);
    if (!options_.max_num_seqs && slot_bytes_ > 0) {
      const int64_t share = std::min(budget / 2, budget - min_kv_bytes());
      const int64_t fitting = std::max<int64_t>(1, share / slot_bytes_ - limits_.draft_slots);
      if (fitting < limits_.max_sequences) {
        limits_.max_sequences = static_cast<int>(fitting);
        explain("max_num_seqs",
                concat("lowered to fit: each sequence's state takes ", format_bytes(slot_bytes_)));
      }
    }
    widen_drafts_within(budget - (limits_.max_sequences + limits_.draft_slots) * slot_bytes_);
    const int working_slots = limits_.max_sequences + limits_.draft_slots;
    limits_.state_slots = working_slots + snapshots_within(budget - working_slots * slot_bytes_);

    const int64_t longest = pages_for(limits_.max_model_len);
    const int64_t typical = std::min(longest, pages_for(kTypicalContext));
    const bool all_are_long = fills_budget() || (options_.max_num_seqs && options_.max_model_len);
    int64_t pages = all_are_long ? limits_.max_sequences * longest
                                 : std::max(longest, limits_.max_sequences * typical);
    explain("kv_pages", all_are_long ? "enough for every sequence at its longest"
                                     : concat("enough for the longest sequence, or for all at ",
                                              typical * limits_.page_tokens, " tokens"));
    if (fills_budget() && limits_.caches_prefixes && pages < kMaxCachedPages) {
      pages = kMaxCachedPages;
      explain("kv_pages", "the most that the prefix cache keeps");
    }
    const int64_t kv_budget = whole_budget - state_bytes(limits_.state_slots);
    if (pages * page_bytes_ > kv_budget) {
      pages = kv_budget / page_bytes_;
      const char* bound = obeys_utilization() ? "the memory that it may fill" : "the free memory";
      explain("kv_pages",
              concat("what ", options_.cache_memory ? "cache_memory" : bound, " holds"));
    }
    limits_.kv_pages = static_cast<int>(std::min(pages, kMaxPages));
    if (pages < longest) {
      limits_.max_model_len = static_cast<int>(pages * limits_.page_tokens);
      explain("max_model_len",
              concat("lowered from ", spec_.max_positions, " to what the KV cache holds"));
    }
    explain("kv_tokens", concat("each takes ", format_bytes(page_bytes_ / limits_.page_tokens)));
    explain(
        "full_length_seqs",
        limits_.full_length_sequences() < limits_.max_sequences
            ? "the KV cache holds this many at max_model_len; if more grow so long, some must wait"
            : "every sequence can reach max_model_len at once");
  }

  const Checkpoint& checkpoint_;
  const ModelSpec& spec_;
  const EngineOptions& options_;
  Plan& plan_;
  Limits& limits_;
  const int64_t page_bytes_;
  const int64_t slot_bytes_;
};

}  // namespace

void plan_sizes(const Checkpoint& checkpoint, const EngineOptions& options, Plan& plan) {
  Sizer(checkpoint, options, plan).run();
}

}  // namespace sluice
