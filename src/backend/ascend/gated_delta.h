#pragma once

#include "backend/ascend/delta_tables.h"
#include "backend/backend.h"

namespace sluice::ascend {

class AscendGatedDelta : public GatedDelta {
 public:
  AscendGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                   CacheStore& cache);

  const DeltaSpec& spec() const { return spec_; }
  void apply(const DeltaTables& tables, const Tensor& projected, const Tensor& out);

 private:
  // A row per token. The operators take BF16 on every chip, and FP32 for `log_decay`.
  struct RuleInputs {
    Tensor q, k, v, beta, log_decay;
  };

  Tensor convolve(const ConvTables& tables, const Tensor& inputs);
  RuleInputs rule_inputs(const Tensor& projected, const Tensor& mixed) const;
  Tensor run_rule(const RecurrenceTables& tables, const RuleInputs& inputs);
  void copy_states(const std::vector<RecurrenceTables::SlotCopy>& copies);

  Context& context_;
  DeltaSpec spec_;
  Tensor taps_, half_taps_;  // [conv_width, channels]
  Tensor unit_length_;       // the weight that makes an RMS norm an L2 norm
  Tensor dt_bias_, decay_rate_, norm_;
  Tensor histories_;  // [slots, conv_width - 1, channels]
  Tensor states_;     // [slots, value_heads, value_dim, key_dim]
};

// Whether the chunked operator runs here with an FP32 state, and stays right under a decay that is
// stronger than its documents allow, as a model's is. Waits for the device.
bool chunked_rule_works(Context& context);

}  // namespace sluice::ascend
