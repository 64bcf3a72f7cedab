#include "backend/ascend/gated_delta.h"

#include <cmath>

#include "backend/ascend/packing.h"

namespace sluice::ascend {

AscendGatedDelta::AscendGatedDelta(Context& context, const DeltaSpec& spec,
                                   const DeltaWeights& weights, CacheStore& cache)
    : context_(context),
      spec_(spec),
      dt_bias_(load_vector(context, weights.dt_bias)),
      norm_(load_vector(context, weights.norm)) {
  const StatePlan& state = context.plan().state;
  const int channels = spec.conv_channels();
  const std::vector<float> by_channel = weights.conv.read_floats();
  std::vector<float> by_tap(by_channel.size());
  for (size_t index = 0; index < by_tap.size(); ++index)
    by_tap[index] = by_channel[index % channels * spec.conv_width + index / channels];
  taps_ = float_constant(context, Type::kF32, {spec.conv_width, channels}, by_tap);

  std::vector<float> rates = weights.a_log.read_floats();
  for (float& rate : rates) rate = -std::exp(rate);
  decay_rate_ = float_constant(context, Type::kF32, {spec.value_heads}, rates);

  histories_ = cache_pool(cache, CacheKind::kStateSlot, type_of(state.conv_dtype),
                          {spare_slot(context) + 1, spec.conv_width - 1, channels});
  states_ = cache_pool(cache, CacheKind::kStateSlot, type_of(state.recurrent_dtype),
                       {slot_count(context), spec.value_heads, spec.value_dim, spec.key_dim});
}

}  // namespace sluice::ascend
