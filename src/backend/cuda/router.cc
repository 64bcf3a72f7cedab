#include "backend/cuda/router.h"

#include "backend/cuda/kernels/routing.h"

namespace sluice::cuda {

CudaRouting::CudaRouting(const Context& context, const MoeSpec& spec)
    : active_experts_(spec.active_experts()),
      experts_(context.zeroed(sizeof(int) * context.limits().max_batched_tokens * active_experts_)),
      weights_(
          context.zeroed(sizeof(float) * context.limits().max_batched_tokens * active_experts_)) {}

CudaRouter::CudaRouter(Context& context, Packer& packer, const MoeSpec& spec,
                       const MoeWeights& weights)
    : context_(context),
      spec_(spec),
      scores_(context, packer, weights.gates()),
      load_(context.zeroed(sizeof(int64_t) * spec.experts)) {
  context.reserve_scratch(sizeof(float) * scores_.max_splits() *
                          context.limits().max_batched_tokens * padded_cols(scores_.outputs()));
}

void CudaRouter::route(const EncodedRows& in, int rows, const CudaRouting& routing) {
  // K is split alike for every batch, so that a token's route is its own.
  const Branch scores = scores_.apply_split(in, rows, 1, scores_.max_splits());
  choose_experts(context_.gpu(), rows, spec_, scores.shares, scores.splits, routing.choices(),
                 load_.data<unsigned long long>());
}

std::vector<int64_t> CudaRouter::expert_load() const {
  std::vector<int64_t> load(spec_.experts);
  context_.copy(load.data(), load_.data(), load_.bytes());
  return load;
}

}  // namespace sluice::cuda
