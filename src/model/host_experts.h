#pragma once

#include "backend/backend.h"

namespace sluice {

// Takes a layer's tokens from a device to the routed experts on the CPU, and their sums back.
class HostExperts {
 public:
  HostExperts(Backend& device, const ModelSpec& spec, int max_rows);

  // `queue_shared` starts the shared expert on the device, which works while the CPU does. It
  // returns where the results will be, or null if the layer has none.
  void run(const ForwardBatch& batch, Router& router, const Experts& experts, const Buffer& input,
           FunctionRef<const Buffer*()> queue_shared, const ResidualAdd& add);

 private:
  Ops& device_ops_;
  Backend& host_;
  int hidden_size_;
  std::vector<float> rows_;
  Owned<Buffer> input_;
  Owned<Buffer> residual_;
  Owned<Routing> routing_;
};

}  // namespace sluice
