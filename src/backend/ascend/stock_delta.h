#pragma once

#include "backend/ascend/delta_tables.h"

namespace sluice::ascend {

// Gated DeltaNet on CANN's operators.
class StockGatedDelta : public AscendGatedDelta {
 public:
  StockGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                  CacheStore& cache);

  Owned<Handle> make_tables(const Step& step) const override;
  void apply(const Handle& handle, const Tensor& projected, const Tensor& out) override;

 private:
  // A row per token. The operators take BF16 on every chip, and FP32 for `log_decay`.
  struct RuleInputs {
    Tensor q, k, v, beta, log_decay;
  };

  Tensor convolve(const ConvTables& tables, const Tensor& inputs);
  RuleInputs rule_inputs(const Tensor& projected, const Tensor& mixed) const;
  Tensor run_rule(const RecurrenceTables& tables, const RuleInputs& inputs);
  void advance(const RuleInputs& in, int row, const Tensor& slot, float scale,
               const Tensor& out) const;
  void copy_states(const std::vector<RecurrenceTables::SlotCopy>& copies);

  Tensor unit_length_;  // the weight that makes an RMS norm an L2 norm
};

}  // namespace sluice::ascend
