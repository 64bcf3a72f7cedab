#pragma once

#include "backend/ascend/gated_delta.h"

namespace sluice::ascend {

// Gated DeltaNet on sluice's own kernels: three launches, and two more if there are chunks.
class CustomGatedDelta : public AscendGatedDelta {
 public:
  static bool takes(const Context& context, const DeltaSpec& spec);

  CustomGatedDelta(Context& context, const DeltaSpec& spec, const DeltaWeights& weights,
                   CacheStore& cache);

  Owned<Handle> make_tables(const Step& step) const override;
  void apply(const Handle& handle, const Tensor& projected, const Tensor& out) override;

 private:
  Tensor patterns_;
};

}  // namespace sluice::ascend
