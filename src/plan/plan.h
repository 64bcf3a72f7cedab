#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "sluice/options.h"
#include "spec/device.h"

namespace sluice {

// The matrices of one role that are stored alike.
struct ModulePlan {
  Role role = Role::kVector;
  DType stored = DType::kBf16;
  DType computed = DType::kBf16;
  int64_t matrices = 0;
  int64_t parameters = 0;
  int64_t bytes = 0;  // resident
};

struct MoePlan {
  std::string path;
  DType dispatch_dtype = DType::kBf16;
  std::string expert_format;  // "w8a8", a float dtype's name, or "mixed"
};

struct StatePlan {
  DType kv_dtype = DType::kBf16;
  DType conv_dtype = DType::kF32;
  DType recurrent_dtype = DType::kF32;
};

// The most that any step or cache holds. Back ends size all their memory from this, at load time.
struct Limits {
  int max_model_len = 0;
  int max_sequences = 0;
  int max_batched_tokens = 0;
  int max_outputs = 0;  // rows of logits per step
  int kv_pages = 0;
  int state_slots = 0;
};

struct MemoryPlan {
  int64_t weight_bytes = 0;
  int64_t kv_cache_bytes = 0;
  int64_t state_bytes = 0;
  int64_t activation_bytes = 0;

  int64_t total_bytes() const {
    return weight_bytes + kv_cache_bytes + state_bytes + activation_bytes;
  }
};

// Every choice about how a model runs. No other code makes these.
struct Plan {
  std::string model_type;
  int layers = 0;
  bool estimate = false;
  Device device;
  int threads = 1;
  std::vector<ModulePlan> modules;
  std::optional<MoePlan> moe;
  StatePlan state;
  Limits limits;
  MemoryPlan memory;
  std::map<std::string, std::string> reasons;  // by the dotted name of a field of the JSON

  DType format_of(const Weight& weight) const;
  // Sets the `format` of each weight.
  void assign_formats(ModelWeights& weights) const;
  std::string json() const;
};

// A pure function. Throws PlanError, with what would work, if the request is impossible.
Plan make_plan(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options);

// Enough of a plan to make a back end and run single ops on it.
Plan plan_without_model(const Device& device, const EngineOptions& options, const Limits& limits);

}  // namespace sluice
