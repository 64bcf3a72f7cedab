#include "plan/plan.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "plan/precision.h"
#include "plan/sizing.h"
#include "plan/support.h"
#include "sluice/error.h"
#include "spec/step.h"

namespace sluice {

Plan plan_without_model(const Device& device, const EngineOptions& options, const Limits& limits) {
  constexpr int kMaxThreads = 1024;
  if (options.threads && (*options.threads < 1 || *options.threads > kMaxThreads)) {
    throw PlanError(
        concat("threads is ", *options.threads, "; it must be from 1 to ", kMaxThreads));
  }
  Plan plan;
  plan.device = device;
  plan.reasons["device.name"] = device.choice;
  plan.reasons["device.isa"] = device.reason;
  plan.threads = options.threads.value_or(device.host_cpus);
  plan.reasons["device.threads"] =
      options.threads ? "as requested"
                      : "the CPUs that the affinity mask and the cgroup's quota allow";
  plan.limits = limits;

  const Capabilities& capabilities = device.capabilities;
  plan.state = {.kv_dtype = capabilities.kv_dtype,
                .conv_dtype = capabilities.conv_dtype,
                .recurrent_dtype = DType::kF32};
  plan.reasons["state.kv_dtype"] = "it is what attention reads on " + capabilities.name;
  plan.reasons["state.conv_dtype"] =
      "it is what the projection gives on " + capabilities.name + ", so saving it rounds nothing";
  plan.reasons["state.recurrent_dtype"] = "rounding the state would compound with every token";
  return plan;
}

Plan make_plan(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options) {
  if (options.quantize != "none" && options.quantize != "w8a8") {
    throw PlanError(concat("quantize is \"", options.quantize, "\"; it must be none or w8a8"));
  }
  Plan plan = plan_without_model(device, options, {});
  plan.model_type = checkpoint.spec.type;
  plan.layers = static_cast<int>(checkpoint.spec.layers.size());
  plan.estimate = checkpoint.estimate;
  if (plan.estimate) {
    plan.reasons["estimate"] =
        "no tensors were read, so sizes and precisions are an estimate from config.json";
  }
  plan_precision(checkpoint, options.quantize == "w8a8", plan);
  check_support(checkpoint, plan);
  plan_sizes(checkpoint, options, plan);
  return plan;
}

DType Plan::format_of(const Weight& weight) const {
  for (const ModulePlan& module : modules) {
    if (module.role == weight.role && module.stored == weight.stored) return module.computed;
  }
  return weight.format;
}

void Plan::assign_formats(ModelWeights& weights) const {
  weights.update_each([&](Weight& weight) { weight.format = format_of(weight); });
}

std::string Plan::json() const {
  using Json = nlohmann::ordered_json;
  Json module_list = Json::array();
  int64_t parameters = 0;
  for (const ModulePlan& module : modules) {
    parameters += module.parameters;
    module_list.push_back({{"role", role_name(module.role)},
                           {"stored", dtype_name(module.stored)},
                           {"computed", dtype_name(module.computed)},
                           {"matrices", module.matrices},
                           {"bytes", module.bytes}});
  }
  Json json;
  json["model"] = {{"type", model_type}, {"layers", layers}, {"parameters", parameters}};
  json["estimate"] = estimate;
  json["device"] = {{"name", device.capabilities.name}, {"isa", device.isa}, {"threads", threads}};
  json["modules"] = module_list;
  json["moe"] = {{"path", moe ? Json(moe->path) : Json()},
                 {"dispatch_dtype", moe ? Json(dtype_name(moe->dispatch_dtype)) : Json()},
                 {"expert_format", moe ? Json(moe->expert_format) : Json()}};
  json["state"] = {{"kv_dtype", dtype_name(state.kv_dtype)},
                   {"conv_dtype", dtype_name(state.conv_dtype)},
                   {"recurrent_dtype", dtype_name(state.recurrent_dtype)}};
  json["limits"] = {{"max_model_len", limits.max_model_len},
                    {"max_num_seqs", limits.max_sequences},
                    {"max_num_batched_tokens", limits.max_batched_tokens},
                    {"kv_pages", limits.kv_pages},
                    {"page_tokens", kPageTokens}};
  json["memory"] = {
      {"weight_bytes", memory.weight_bytes}, {"kv_cache_bytes", memory.kv_cache_bytes},
      {"state_bytes", memory.state_bytes},   {"activation_bytes", memory.activation_bytes},
      {"total_bytes", memory.total_bytes()}, {"available_bytes", device.available_bytes}};
  json["reasons"] = reasons;
  return json.dump(2);
}

}  // namespace sluice
