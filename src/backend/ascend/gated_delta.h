#pragma once

#include <algorithm>

#include "backend/ascend/context.h"
#include "backend/backend.h"

namespace sluice::ascend {

// A layer's slots, and one more: its convolution history stays zero. So does its recurrent state,
// except that CANN's operators leave there what nobody will read.
inline int spare_slot(const Context& context) { return context.plan().limits.state_slots; }

// Of recurrent states. CANN's operator takes no more tokens at once than there are slots.
inline int slot_count(const Context& context) {
  return std::max(spare_slot(context) + 1, context.plan().device.profile.min_state_slots);
}

// One layer's weights and pools. Either sluice's kernels or CANN's operators compute it.
class AscendGatedDelta : public GatedDelta {
 public:
  const DeltaSpec& spec() const { return spec_; }
  // What all layers need to know of a step.
  virtual Owned<Handle> make_tables(const Step& step) const = 0;
  virtual void apply(const Handle& tables, const Tensor& projected, const Tensor& out) = 0;

 protected:
  AscendGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                   CacheStore& cache);

  Context& context_;
  DeltaSpec spec_;
  Tensor taps_;  // [conv_width, channels]
  Tensor dt_bias_, decay_rate_, norm_;
  Tensor histories_;  // [slots, conv_width - 1, channels]
  Tensor states_;     // [slots, value_heads, value_dim, key_dim]
};

}  // namespace sluice::ascend
