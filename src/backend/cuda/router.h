#pragma once

#include "backend/cuda/linear.h"

namespace sluice::cuda {

class CudaRouting : public Routing {
 public:
  CudaRouting(const Context& context, const MoeSpec& spec);

  Choices choices() const { return {experts_.data<int>(), weights_.data<float>(), slots_}; }

 private:
  int slots_;
  DeviceMemory experts_;
  DeviceMemory weights_;
};

class CudaRouter : public Router {
 public:
  CudaRouter(Context& context, Packer& packer, const MoeSpec& spec, const MoeWeights& weights);

  void route(const EncodedRows& in, int rows, const CudaRouting& routing);
  std::vector<int64_t> load() const;

 private:
  const Context& context_;
  MoeSpec spec_;
  CudaLinear scores_;
  DeviceMemory load_;
};

}  // namespace sluice::cuda
