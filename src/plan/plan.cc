#include "plan/plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "plan/advice.h"
#include "plan/exchange.h"
#include "plan/execution.h"
#include "plan/ngram_table.h"
#include "plan/offload.h"
#include "plan/placement_file.h"
#include "plan/precision.h"
#include "plan/ranks.h"
#include "plan/sizing.h"
#include "plan/speculation.h"
#include "plan/speed.h"
#include "plan/support.h"
#include "plan/vision.h"
#include "sluice/error.h"
#include "spec/step.h"

namespace sluice {
namespace {

using OrderedJson = nlohmann::ordered_json;

std::vector<Placement> plan_placements(const PlacementShape& shape, const EngineOptions& options) {
  if (options.expert_placement) return read_placements(*options.expert_placement, shape);
  std::vector placements(shape.layers, Placement::contiguous(shape.experts, shape.ranks));
  return placements;
}

void plan_experts(const ModelSpec& spec, const EngineOptions& options, Plan& plan) {
  std::set<DType> formats;
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kExperts) formats.insert(module.computed);
  }
  if (formats.empty()) {
    check_dense_options(options);
    return;
  }
  MoePlan moe = plan_exchange(plan.expert_device(), formats, plan.ranks, options, plan.reasons);
  moe.placements =
      plan_placements({spec.count(FeedForward::kMoe), spec.moe.experts, plan.ranks}, options);
  plan.reasons["moe.experts_per_rank"] = options.expert_placement
                                             ? "at most; as expert_placement says"
                                             : "at most; equal runs of experts, in order";
  const auto& fit = plan.device.profile.exchange.fit;
  if (plan.ranks > 1 && fit) fit(spec, options, moe, plan.reasons);
  plan.moe = std::move(moe);
}

OrderedJson moe_json(const MoePlan& moe) {
  const auto wire_if_used = [&](DispatchMode mode) {
    return moe.mode.value_or(mode) == mode ? OrderedJson(wire_name(moe.wire_for(mode)))
                                           : OrderedJson();
  };
  int max_local_experts = 0;
  for (const Placement& placement : moe.placements)
    max_local_experts = std::max(max_local_experts, placement.max_local_experts());
  return {{"path", moe.fused ? "fused" : "unfused"},
          {"expert_format", moe.expert_format},
          {"dispatch_mode", moe.mode ? mode_name(*moe.mode) : "auto"},
          {"dispatch_dtype", wire_name(moe.wire_for(moe.mode.value_or(DispatchMode::kNormal)))},
          {"normal_dtype", wire_if_used(DispatchMode::kNormal)},
          {"low_latency_dtype", wire_if_used(DispatchMode::kLowLatency)},
          {"lossy", moe.lossy},
          {"experts_per_rank", max_local_experts}};
}

// The same fields, all null.
OrderedJson dense_json() {
  OrderedJson json = moe_json({});
  for (OrderedJson& value : json) value = nullptr;
  return json;
}

OrderedJson sampling_json(const SamplingParams& sampling) {
  // Through text, so that 0.95 is not shown as 0.949999988079071.
  const auto shown = [](const auto& value) {
    return value ? OrderedJson::parse(concat(*value)) : OrderedJson();
  };
  return {{"temperature", shown(sampling.temperature)},
          {"top_k", shown(sampling.top_k)},
          {"top_p", shown(sampling.top_p)},
          {"min_p", shown(sampling.min_p)},
          {"repetition_penalty", shown(sampling.repetition_penalty)},
          {"presence_penalty", shown(sampling.presence_penalty)},
          {"frequency_penalty", shown(sampling.frequency_penalty)},
          {"max_tokens", shown(sampling.max_tokens)}};
}

// What the checkpoint's configs ask for, and how far that is followed.
void report_settings(const Checkpoint& checkpoint, Plan& plan) {
  plan.sampling = checkpoint.sampling_defaults;
  if (!checkpoint.sampling_reason.empty()) {
    plan.reasons["sampling.temperature"] = checkpoint.sampling_reason;
  }
  if (plan.sampling.max_tokens) {
    plan.reasons["sampling.max_tokens"] = "the checkpoint's max_new_tokens";
  }
  if (checkpoint.has_cache_scales) {
    plan.reasons["state.kv_dtype"] +=
        concat("; the checkpoint has scales for a quantised KV cache, which go unused because the ",
               "cache is kept in ", dtype_name(plan.state.kv_dtype));
  }
  plan.warnings.insert(plan.warnings.end(), checkpoint.warnings.begin(), checkpoint.warnings.end());
}

Plan plan_device(const Device& device, const EngineOptions& options, const RankLayout& layout,
                 const Limits& limits) {
  constexpr int kMaxThreads = 1024;
  if (options.threads && (*options.threads < 1 || *options.threads > kMaxThreads)) {
    throw PlanError(
        concat("threads is ", *options.threads, "; it must be from 1 to ", kMaxThreads));
  }
  Plan plan;
  plan.device = device;
  plan.reasons["device.name"] = device.choice;
  plan.reasons["device.isa"] = device.reason;
  if (device.query_failed) {
    plan.warnings.push_back(concat("the device query failed, so only what every ",
                                   device.profile.name, " device can do is used"));
  }
  plan.warnings.insert(plan.warnings.end(), device.warnings.begin(), device.warnings.end());
  plan.ranks = layout.ranks;
  plan.tp_size = layout.tp_size;
  plan.reasons["device.ep_size"] = layout.ranks_reason;
  plan.reasons["device.tp_size"] = layout.tp_reason;
  const int neighbours = device.sharing_ranks > 0 ? device.sharing_ranks : plan.ranks;
  plan.threads = options.threads.value_or(std::max(1, device.host_cpus / neighbours));
  plan.reasons["device.threads"] =
      options.threads ? "as requested"
                      : concat(neighbours > 1 ? "a rank's share of " : "",
                               "the cores that the affinity mask and the cgroup's quota allow");
  plan.limits = limits;
  plan.limits.page_tokens = device.profile.page_tokens;

  const DeviceProfile& profile = device.profile;
  plan.state = {.kv_dtype = profile.kv_dtype,
                .conv_dtype = profile.conv_dtype,
                .recurrent_dtype = DType::kF32};
  plan.reasons["state.kv_dtype"] = "it is what attention reads on " + profile.name;
  plan.reasons["state.conv_dtype"] =
      profile.half_dtype() == DType::kBf16
          ? "it is what the projection gives on " + profile.name + ", so saving it rounds nothing"
          : "the device is not known to have bf16, so its projection gives f16";
  plan.reasons["state.recurrent_dtype"] = "rounding the state would compound with every token";
  plan_execution(options, plan);
  return plan;
}

void plan_cache_dir(const EngineOptions& options, Plan& plan) {
  if (!options.cache_dir) {
    if (options.cache_dir_size) throw PlanError("cache_dir_size needs cache_dir");
    return;
  }
  if (options.cache_dir->empty()) throw PlanError("cache_dir is empty; name a folder");
  if (!options.enable_prefix_caching) throw PlanError("cache_dir needs enable_prefix_caching");
  const std::string size = options.cache_dir_size.value_or("20GiB");
  plan.disk_cache_bytes = parse_bytes(size).value_or(0);
  if (plan.disk_cache_bytes <= 0)
    throw PlanError(concat("cache_dir_size is \"", size, "\"; expected a size such as 20GiB"));
  plan.reasons["limits.cache_dir_bytes"] = options.cache_dir_size ? "as requested" : "the default";
}

// The parts that a model can run without, and where its experts are.
struct Extras {
  ExpertTier tier;
  int image_tokens = 0;
  bool draft_head = false;
  std::string shortfall = {};  // that led to the tier, if it was not asked for
};

Plan plan_model(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options,
                const Extras& extras) {
  const Quantize quantize = parse_quantize(options.quantize);
  Plan plan = plan_device(device, options, plan_ranks(checkpoint.spec, device, options), {});
  plan.model_type = checkpoint.spec.type;
  plan.layers = static_cast<int>(checkpoint.spec.layers.size());
  plan.vocab_size = checkpoint.spec.vocab_size;
  plan.estimate = checkpoint.estimate;
  plan.offload.on_cpu = extras.tier.on_cpu;
  if (plan.estimate) {
    plan.reasons["estimate"] =
        "no tensors were read, so sizes and precisions are an estimate from the metadata";
  }
  report_settings(checkpoint, plan);
  plan_precision(checkpoint, quantize, plan);
  check_support(checkpoint, plan);
  plan_experts(checkpoint.spec, options, plan);
  plan_speculation(checkpoint, options, extras.draft_head, plan);
  if (extras.image_tokens > 0)
    plan.vision = plan_vision(checkpoint.vision.value(), plan, quantize, extras.image_tokens);
  plan_execution(options, plan);
  plan_ngram_table(checkpoint, options, plan);
  plan_cache_dir(options, plan);
  OffloadPlanner offload(checkpoint, options, extras.tier, plan);
  plan_sizes(checkpoint, options, plan);
  offload.finish();
  use_spare_memory_for_table(options, plan);
  plan_speed(checkpoint.spec, plan);
  return plan;
}

Extras requested_extras(const Checkpoint& checkpoint, const Device& device,
                        const EngineOptions& options) {
  const std::vector<int> choices = image_token_choices(checkpoint, options);
  return {.tier = expert_tiers(checkpoint.spec, device, options).front(),
          .image_tokens = options.max_image_pixels && !choices.empty() ? choices.front() : 0};
}

// With only the parts that were asked for. If it lacks memory, the error says what would not.
Plan plan_or_advise(const Checkpoint& checkpoint, const Device& device,
                    const EngineOptions& options) {
  const auto try_plan = [&](const EngineOptions& changed) {
    try {
      plan_model(checkpoint, device, changed, requested_extras(checkpoint, device, changed));
      return Fit::kFits;
    } catch (const MemoryShortfall&) {
      return Fit::kLacksMemory;
    } catch (const PlanError&) {
      return Fit::kRefused;
    }
  };
  try {
    return plan_model(checkpoint, device, options, requested_extras(checkpoint, device, options));
  } catch (const MemoryShortfall& shortfall) {
    const std::string advice = advise(checkpoint, device, options, try_plan);
    throw MemoryShortfall(
        concat(shortfall.what(), ". ",
               advice.empty() ? "Only more memory or a smaller model would fit" : advice));
  }
}

// The same, or else in the first slower tier that fits, which it puts in `taken`.
Plan plan_in_any_tier(const Checkpoint& checkpoint, const Device& device,
                      const EngineOptions& options, Extras& taken) {
  try {
    return plan_or_advise(checkpoint, device, options);
  } catch (const MemoryShortfall& shortfall) {
    const std::vector<ExpertTier> tiers = expert_tiers(checkpoint.spec, device, options);
    for (const ExpertTier& tier : std::span(tiers).subspan(1)) {
      try {
        taken.tier = tier;
        taken.shortfall = shortfall.what();
        return plan_model(checkpoint, device, options, taken);
      } catch (const PlanError&) {
        continue;
      }
    }
    throw;
  }
}

OrderedJson offload_json(const Plan& plan) {
  const OffloadPlan& offload = plan.offload;
  OrderedJson json = {{"device", plan.expert_device().profile.name},
                      {"location", offload.cached_experts > 0 ? "disk" : "memory"}};
  if (offload.on_cpu) {
    json.update({{"host_bytes", offload.host_bytes},
                 {"host_available_bytes", plan.expert_device().available_bytes}});
  }
  if (offload.cached_experts > 0) {
    json.update({{"cached_per_layer", offload.cached_experts},
                 {"read_bytes_per_token", offload.read_bytes_per_token},
                 {"read_bytes_per_chunk", offload.read_bytes_per_chunk}});
  }
  return json;
}

OrderedJson speed_json(const Plan& plan) {
  const int64_t bandwidth = plan.device.bytes_per_second;
  const double limit = std::round(10.0 * static_cast<double>(bandwidth) /
                                  static_cast<double>(plan.bytes_per_token)) /
                       10;
  return {{"bytes_per_token", plan.bytes_per_token},
          {"bytes_per_second", bandwidth > 0 ? OrderedJson(bandwidth) : OrderedJson()},
          {"decode_limit_tok_s", bandwidth > 0 ? OrderedJson(limit) : OrderedJson()}};
}

}  // namespace

Plan plan_without_model(const Device& device, const EngineOptions& options, const Limits& limits) {
  return plan_device(device, options, requested_ranks(device, options), limits);
}

// A part that nobody asked for must not cost the model its place, or a useful context.
Plan make_plan(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options) {
  constexpr int kUsefulContext = 32768;
  Extras taken = requested_extras(checkpoint, device, options);
  Plan plan = plan_in_any_tier(checkpoint, device, options, taken);
  const std::string shortfall = taken.shortfall;
  // Returns why not, if it cannot.
  const auto take = [&](const Extras& extras) -> std::string {
    try {
      Plan larger = plan_model(checkpoint, device, options, extras);
      if (larger.limits.max_model_len < std::min(plan.limits.max_model_len, kUsefulContext))
        return concat("only ", larger.limits.max_model_len, " tokens of context fit");
      plan = std::move(larger);
      taken = extras;
      return "";
    } catch (const PlanError& error) {
      return error.what();
    }
  };
  // With experts on disk, whatever is added takes memory from them.
  const bool is_short = plan.offload.cached_experts > 0 && !options.expert_memory;
  std::vector<int> image_tokens = image_token_choices(checkpoint, options);
  std::string obstacle;
  if (is_short && image_tokens.size() > 1) {
    image_tokens.erase(image_tokens.begin());
    obstacle = "the experts need the memory";
  }
  for (const int tokens : image_tokens) {
    if (plan.vision) break;
    if (std::string problem = take({taken.tier, tokens}); !problem.empty())
      obstacle = std::move(problem);
  }
  if (checkpoint.draft && !options.num_speculative_tokens && !is_short)
    take({taken.tier, taken.image_tokens, true});
  if (!shortfall.empty())
    plan.warnings.push_back(concat(describe_tier(plan), ", as there is ", shortfall));
  explain_vision(checkpoint, options, obstacle, plan);
  return plan;
}

Plan make_estimate(const Checkpoint& checkpoint, Device device, const EngineOptions& options) {
  try {
    return make_plan(checkpoint, device, options);
  } catch (const MemoryShortfall& shortfall) {
    const int64_t available = std::exchange(device.available_bytes, int64_t{1} << 62);
    const std::shared_ptr<const Device> host = device.host;
    if (host) {
      Device unlimited = *host;
      unlimited.available_bytes = device.available_bytes;
      device.host = std::make_shared<Device>(unlimited);
    }
    Plan plan = make_plan(checkpoint, device, options);
    plan.device.host = host;
    plan.device.available_bytes = available;
    plan.fits = false;
    plan.warnings.emplace_back(shortfall.what());
    return plan;
  }
}

MoePlan plan_moe_operator(const Device& device, const std::set<DType>& expert_formats, int experts,
                          int ranks, const EngineOptions& options) {
  check_ranks(device, ranks);
  Reasons reasons;
  MoePlan moe = plan_exchange(device, expert_formats, ranks, options, reasons);
  moe.placements = plan_placements({1, experts, ranks}, options);
  return moe;
}

std::string Plan::json() const {
  OrderedJson module_list = OrderedJson::array();
  int64_t parameters = 0;
  for (const ModulePlan& module : modules) {
    parameters += module.parameters;
    if (module.role == Role::kNgramTable) continue;
    module_list.push_back({{"role", role_name(module.role)},
                           {"stored", module.stored_name},
                           {"computed", dtype_name(module.computed)},
                           {"rotation", module.rotation},
                           {"matrices", module.matrices},
                           {"bytes", module.bytes}});
  }
  OrderedJson json;
  json["model"] = {{"type", model_type}, {"layers", layers}, {"parameters", parameters}};
  json["estimate"] = estimate;
  json["fits"] = fits;
  json["supported"] = device.refusal.empty();
  json["device"] = {{"name", device.profile.name},
                    {"isa", device.isa},
                    {"ep_size", ranks},
                    {"tp_size", tp_size},
                    {"threads", threads}};
  if (!device.operators.empty()) json["device"]["operators"] = device.operators;
  json["modules"] = module_list;
  json["moe"] = moe ? moe_json(*moe) : dense_json();
  if (moe) json["experts"] = offload_json(*this);
  const char* method = speculation.uses_head ? "mtp" : "lookup";
  json["speculation"] = {{"method", speculation.tokens > 0 ? method : "none"},
                         {"num_speculative_tokens", speculation.tokens}};
  json["vision"] = {{"enabled", vision.has_value()}};
  if (vision) {
    json["vision"].update({{"pixels_per_side", vision->spec.pixels_per_side()},
                           {"min_pixels", vision->spec.min_pixels},
                           {"max_pixels", vision->spec.max_pixels}});
  }
  if (ngram_table.bytes > 0) {
    json["ngram_table"] = {{"location", ngram_table.in_memory ? "memory" : "disk"},
                           {"parameters", ngram_table.parameters},
                           {"bytes", ngram_table.bytes}};
  }
  json["execution"] = {{"graphs", execution.graphs},
                       {"overlap_launches", execution.overlap_launches},
                       {"async_scheduling", execution.async_scheduling}};
  json["sampling"] = sampling_json(sampling);
  json["state"] = {{"kv_dtype", dtype_name(state.kv_dtype)},
                   {"conv_dtype", dtype_name(state.conv_dtype)},
                   {"recurrent_dtype", dtype_name(state.recurrent_dtype)}};
  json["limits"] = {
      {"max_model_len", limits.max_model_len},
      {"max_num_seqs", limits.max_sequences},
      {"max_num_batched_tokens", limits.max_batched_tokens},
      {"inter_token_latency_ms", limits.inter_token_ms},
      {"enable_prefix_caching", limits.caches_prefixes},
      {"state_snapshots", limits.state_slots - limits.max_sequences - limits.draft_slots},
      {"kv_pages", limits.kv_pages},
      {"page_tokens", limits.page_tokens},
      {"kv_tokens", int64_t{limits.kv_pages} * limits.page_tokens},
      {"full_length_seqs", limits.full_length_sequences()}};
  if (disk_cache_bytes > 0) json["limits"]["cache_dir_bytes"] = disk_cache_bytes;
  json["memory"] = {
      {"weight_bytes", memory.weight_bytes},      {"kv_cache_bytes", memory.kv_cache_bytes},
      {"state_bytes", memory.state_bytes},        {"activation_bytes", memory.activation_bytes},
      {"exchange_bytes", memory.exchange_bytes},  {"vision_bytes", memory.vision_bytes},
      {"total_bytes", memory.total_bytes()},      {"sharing_ranks", memory.sharing_ranks},
      {"available_bytes", device.available_bytes}};
  json["speed"] = speed_json(*this);
  json["reasons"] = reasons;
  json["warnings"] = warnings;
  return json.dump(2);
}

}  // namespace sluice
