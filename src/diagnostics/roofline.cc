#include "diagnostics/roofline.h"

#include <algorithm>

namespace sluice {
namespace {

double as_double(int64_t value) { return static_cast<double>(value); }

}  // namespace

double least_seconds(const Work& work, const ModelSpec& spec, const Plan& plan,
                     const DeviceRates& rates) {
  const bool has_head = std::ranges::count(plan.modules, Role::kHead, &ModulePlan::role) > 0;
  double arithmetic = 0;
  double bytes = 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.role == Role::kVector || (module.role == Role::kEmbedding && has_head)) continue;
    double uses = as_double(work.rows);  // of each weight
    double reads = as_double(work.steps);
    if (module.role == Role::kHead || module.role == Role::kEmbedding) {
      uses = as_double(work.outputs);
      reads = std::min(reads, uses);
    } else if (module.role == Role::kExperts) {
      uses *= as_double(spec.moe.top_k) / spec.moe.experts;
      reads = as_double(work.experts_hit) / spec.moe.experts / spec.count(FeedForward::kMoe);
    }
    const bool in_integers = module.computed == DType::kInt8 || is_4_bit(module.computed);
    const double rate = in_integers ? rates.int8_ops_per_second : rates.float_ops_per_second;
    arithmetic += 2 * uses * as_double(module.parameters) / rate;
    bytes += reads * as_double(module.bytes);
  }

  // Attention multiplies by a key and by a value; the delta rule reads, updates and reads again.
  const double attention_layers = spec.count(Mixer::kAttention);
  const double state_values =
      as_double(spec.count(Mixer::kGatedDelta)) * spec.delta.key_dim * spec.delta.output_width();
  const double products =
      2 * attention_layers * spec.attention.output_width() * as_double(work.keys_attended) +
      3 * state_values * as_double(work.rows);
  arithmetic += 2 * products / rates.float_ops_per_second;
  bytes += 2 * attention_layers * spec.attention.kv_width() * dtype_bytes(plan.state.kv_dtype) *
           as_double(work.keys_read);
  bytes += state_values * dtype_bytes(plan.state.recurrent_dtype) * as_double(work.sequences);
  return std::max(arithmetic, bytes / rates.bytes_per_second);
}

}  // namespace sluice
