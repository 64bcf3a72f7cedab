#pragma once

#include "backend/cuda/linear.h"

namespace sluice::cuda {

class CudaRouting : public Routing {
 public:
  CudaRouting(const Context& context, const MoeSpec& spec);

  Choices choices() const {
    return {experts_.data<int>(), weights_.data<float>(), active_experts_};
  }

 private:
  int active_experts_;
  DeviceMemory experts_;
  DeviceMemory weights_;
};

class CudaRouter : public Router {
 public:
  CudaRouter(Context& context, Packer& packer, const MoeSpec& spec, const MoeWeights& weights);

  void route(const EncodedRows& in, int rows, const CudaRouting& routing);
  std::vector<int64_t> expert_load() const override;

 private:
  const Context& context_;
  MoeSpec spec_;
  CudaLinear scores_;
  DeviceMemory load_;
};

}  // namespace sluice::cuda
