#pragma once

// What rank 0 tells a worker before its first step.

#include <string>

#include "checkpoint/checkpoint.h"
#include "comm/messages.h"
#include "plan/plan.h"

namespace sluice {

// What a worker is told before there is a plan.
struct Greeting {
  template <typename Visit>
  void for_each_field(Visit visit) {
    visit(device);
    visit(custom_kernels);
    visit(has_rank_trial);
  }

  std::string device;
  bool custom_kernels = true;
  bool has_rank_trial = false;
};

// All that a worker needs to make rank 0's plan again, and to check that it has.
struct WorkerConfig {
  template <typename Visit>
  void for_each_field(Visit visit) {
    const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
    visit_all(origin.path, origin.random_config, origin.hf_overrides,
              options.gpu_memory_utilization, options.device, options.threads, options.quantize,
              options.cache_memory, options.max_model_len, options.max_num_seqs,
              options.max_num_batched_tokens, options.enable_prefix_caching,
              options.inter_token_latency_ms, options.num_speculative_tokens, options.ep_size,
              options.tp_size, options.moe, options.dispatch_mode, options.dispatch_dtype,
              options.expert_placement, options.enforce_eager, options.overlap_launches,
              options.async_scheduling, options.language_model_only, options.max_image_pixels,
              options.ngram_table, options.cache_dir, options.cache_dir_size, options.expert_device,
              options.expert_memory, host_cpus, available_bytes, total_bytes, sharing_ranks,
              numa_nodes, shares_memory, model, plan);
  }

  CheckpointOrigin origin;
  EngineOptions options;
  int host_cpus = 0;
  int64_t available_bytes = 0;
  int64_t total_bytes = 0;
  int sharing_ranks = 0;
  int numa_nodes = 1;
  bool shares_memory = true;
  uint64_t model = 0;
  std::string plan;
};

template <typename Fields>
void tell_workers(Transport& transport, Fields fields) {
  Message message;
  fields.for_each_field([&](const auto& field) { message.put(field); });
  for (int rank = 1; rank < transport.size(); ++rank) message.send(transport, rank);
}

template <typename Fields>
Fields hear_from_rank_0(Transport& transport) {
  Message message;
  message.receive(transport, 0);
  Fields fields;
  fields.for_each_field([&](auto& field) { message.take(field); });
  return fields;
}

// Covers every tensor's name, shape and dtype, and the values of some first rows, so that two
// fine-tunes of one model differ too.
uint64_t fingerprint(const Checkpoint& checkpoint);

std::string plan_with_placements(const Plan& plan);

}  // namespace sluice
