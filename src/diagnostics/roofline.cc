#include "diagnostics/roofline.h"

#include <algorithm>

namespace sluice {
namespace {

double as_double(int64_t value) { return static_cast<double>(value); }

Op op_that_reads(Role role) {
  switch (role) {
    case Role::kEmbedding:
    case Role::kHead:
      return Op::kHead;
    case Role::kRouter:
      return Op::kRoute;
    case Role::kExperts:
    case Role::kSharedExpert:
      return Op::kExperts;
    case Role::kHyperConnection:
      return Op::kStreams;
    default:
      return Op::kLinear;
  }
}

// How much of a role's work in the whole model comes after the last layer's mixer.
double share_after_last_mixer(Role role, const ModelSpec& spec, double parameters) {
  const Mixer mixer = spec.layers.back().mixer;
  const FeedForward feed_forward = spec.layers.back().feed_forward;
  if (role == Role::kAttention || role == Role::kDeltaNet) {
    const bool attends = mixer == Mixer::kAttention;
    if (attends != (role == Role::kAttention)) return 0;
    const double width = attends ? spec.attention.output_width() : spec.delta.output_width();
    return std::min(1.0, width * spec.hidden_size / parameters);
  }
  if (role == Role::kHyperConnection) return 2.0 / static_cast<double>(2 * spec.layers.size() + 1);
  if (role == Role::kIndexer || role == Role::kPle) return 0;
  const bool is_dense = role == Role::kDenseFfn;
  if (role == Role::kDeltaGates || is_dense != (feed_forward == FeedForward::kDense)) return 0;
  return 1.0 / spec.count(feed_forward);
}

}  // namespace

ByOp<Cost> min_costs(const Work& work, const ModelSpec& spec, const Plan& plan,
                     const DeviceRates& rates) {
  ByOp<Cost> costs = {};
  const auto add = [&](Op op, double products, double ops_per_second, double bytes) {
    costs.of(op) += {2 * products / ops_per_second, bytes / rates.bytes_per_second};
  };
  const bool has_head = std::ranges::count(plan.modules, Role::kHead, &ModulePlan::role) > 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kVector || module.role == Role::kNgramTable ||
        (module.role == Role::kEmbedding && has_head))
      continue;
    const Op op = op_that_reads(module.role);
    const double for_outputs =
        op == Op::kHead ? 1
                        : share_after_last_mixer(module.role, spec, as_double(module.parameters));
    // Of each weight.
    double uses = for_outputs * as_double(work.outputs) + (1 - for_outputs) * as_double(work.rows);
    double reads = std::min(as_double(work.steps), uses);
    if (module.role == Role::kExperts) {
      uses *= as_double(spec.moe.top_k) / spec.moe.experts;
      reads = as_double(work.experts_hit) / spec.moe.experts / spec.count(FeedForward::kMoe);
    }
    const bool in_integers = module.computed == DType::kInt8 || takes_int8_blocks(module.computed);
    add(op, uses * as_double(module.parameters),
        in_integers ? rates.int8_ops_per_second : rates.float_ops_per_second,
        reads * as_double(module.bytes));
  }

  // Attention multiplies by a key and by a value; the delta rule reads, updates and reads again.
  const double keys_and_values = 2.0 * spec.count(Mixer::kAttention);
  const bool ends_in_attention = spec.layers.back().mixer == Mixer::kAttention;
  const double spared =
      ends_in_attention ? as_double(work.keys_attended - work.keys_of_outputs) : 0;
  add(Op::kAttention,
      (keys_and_values * as_double(work.keys_attended) - 2 * spared) *
          spec.attention.output_width(),
      rates.float_ops_per_second,
      keys_and_values * spec.attention.kv_width() * dtype_bytes(plan.state.kv_dtype) *
          as_double(work.keys_read));
  const IndexerSpec& indexer = spec.attention.indexer;
  const double index_values = spec.count(Mixer::kAttention) * indexer.head_dim;
  add(Op::kAttention, index_values * indexer.heads * as_double(work.blocks_scored),
      rates.float_ops_per_second,
      index_values * dtype_bytes(plan.state.kv_dtype) * as_double(work.blocks_read));
  const double state_values =
      as_double(spec.count(Mixer::kGatedDelta)) * spec.delta.key_dim * spec.delta.output_width();
  add(Op::kGatedDelta, 3 * state_values * as_double(work.rows), rates.float_ops_per_second,
      state_values * dtype_bytes(plan.state.recurrent_dtype) * as_double(work.sequences));
  return costs;
}

}  // namespace sluice
