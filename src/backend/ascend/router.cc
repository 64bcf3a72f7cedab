#include "backend/ascend/router.h"

namespace sluice::ascend {

AscendRouting::AscendRouting(Context& context, const MoeSpec& spec) {
  const int rows = context.plan().limits.max_batched_tokens;
  experts = context.allocate(Type::kInt32, {rows, spec.top_k});
  weights = context.allocate(Type::kF32, experts.dims);
  if (spec.shared_width > 0) shared_weights = context.allocate(Type::kF32, {rows, 1});
}

AscendRouter::AscendRouter(Context& context, Packer& packer, const MoeSpec& spec,
                           const MoeWeights& weights)
    : context_(context),
      spec_(spec),
      logits_(context, packer, weights.gates()),
      tally_(std::make_shared<Tally>(
          Tally{context.stream().allocate(
                    sizeof(int32_t) * context.plan().limits.max_batched_tokens * spec.top_k,
                    Place::kPinnedHost),
                std::vector<int64_t>(spec.experts)})) {}

void AscendRouter::route(const Tensor& x, const AscendRouting& routing) {
  const int64_t rows = x.dims[0];
  context_.when_done([tally = tally_, pairs = rows * spec_.top_k] {
    const auto* choices = reinterpret_cast<const int32_t*>(tally->choices.get());
    for (const int32_t expert : std::span(choices, pairs)) ++tally->load.at(expert);
  });
  if (context_.is_replaying()) return;
  const Tensor logits = logits_.product(x, Type::kF32);
  // The top-k operator promises nothing for a NaN, and a wild expert id would harm other rows.
  // Such a row goes to arbitrary experts instead, and comes back as NaN.
  const Tensor finite = context_.scratch(Type::kF32, {rows, spec_.experts});
  context_.launch(aclnn::kNanToNum, logits.cols(0, spec_.experts), 0, 0, 0, finite);
  const Tensor experts = routing.experts.rows(0, rows);
  context_.launch(aclnn::kGating, finite, {}, spec_.top_k, spec_.renormalize ? 1 : 0, false,
                  routing.weights.rows(0, rows), experts, {});
  if (routing.shared_weights.present()) {
    context_.launch(aclnn::kSigmoid, logits.cols(spec_.experts, 1),
                    routing.shared_weights.rows(0, rows));
  }
  context_.queue_copy(tally_->choices.get(), experts.data(), experts.bytes(),
                      acl::CopyKind::kDeviceToHost);
}

std::vector<int64_t> AscendRouter::expert_load() const {
  context_.stream().make_current();
  context_.synchronize();
  return tally_->load;
}

}  // namespace sluice::ascend
