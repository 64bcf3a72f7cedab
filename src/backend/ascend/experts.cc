#include "backend/ascend/experts.h"

#include <algorithm>
#include <array>

#include "base/numbers.h"

namespace sluice::ascend {

AscendExperts::AscendExperts(Context& context, Packer& packer, const MoeSpec& spec,
                             const MoeWeights& weights, const Placement& placement, int rank,
                             bool fused)
    : context_(context), local_experts_(placement.max_local_experts()), is_fused_(fused) {
  const int granule = context.plan().device.profile.expert_granule;
  const int64_t hidden = row_width_ = round_up(weights.experts.front().gate.cols, granule);
  const int64_t width = round_up(spec.width, granule);
  std::vector<Packer::Part> first, second;
  int64_t local = 0;
  for (const int id : placement.experts_of_rank[rank]) {
    const FfnWeights& expert = weights.experts[id];
    first.push_back({&expert.gate, 2 * local * width});
    first.push_back({&expert.up, (2 * local + 1) * width});
    second.push_back({&expert.down, local++ * hidden});
  }
  // A rank that holds no expert still needs stacks of the right types.
  const FfnWeights nothing = {weights.experts.front().gate.slice_rows(0, 0),
                              {},
                              weights.experts.front().down.slice_rows(0, 0)};
  first.push_back({&nothing.gate, 0});
  second.push_back({&nothing.down, 0});
  gate_up_ = load_stack(packer, {local_experts_, hidden, 2 * width}, first);
  down_ = load_stack(packer, {local_experts_, width, hidden}, second);

  std::vector<int32_t> ids = placement.owners_seen_from(rank, spec.experts);
  for (int expert = 0; expert < spec.experts; ++expert) {
    const std::vector<int>& held = placement.experts_of_rank[ids[expert]];
    ids[expert] = ids[expert] * local_experts_ + (std::ranges::find(held, expert) - held.begin());
    is_in_order_ = is_in_order_ && ids[expert] == expert;
  }
  physical_ids_ = context.constant(Type::kInt32, {spec.experts}, ids.data());

  if (weights.shared.gate.present()) {
    shared_gate_up_.emplace(context, packer, std::array{weights.shared.gate, weights.shared.up});
    shared_down_.emplace(context, packer, std::array{weights.shared.down});
  }
}

AscendExperts::Stack AscendExperts::load_stack(Packer& packer, const Dims& dims,
                                               std::span<const Packer::Part> parts) const {
  const Packer::Packed packed = is_fused_ ? packer.pack_rows({dims[0] * dims[2], dims[1]}, parts)
                                          : packer.pack_nz(dims, parts);
  Stack stack = {is_fused_ ? packed.values.split(0, dims[0]) : packed.values, {}};
  if (!stack.is_int8()) return stack;
  // With CANN's operator, the type of the scales decides that of the product: FP32 ones give F16.
  const Type type = !is_fused_ && context_.half() == Type::kBf16 ? Type::kBf16 : Type::kF32;
  stack.scales = float_constant(context_, type, {dims[0], dims[2]}, packed.scales);
  return stack;
}

Tensor AscendExperts::physical_ids(const Tensor& experts) const {
  if (is_in_order_) return experts;
  return select_rows(context_, physical_ids_, experts.flat()).reshaped(experts.dims);
}

Tensor AscendExperts::grouped_product(const Stack& stack, Rows rows, const Tensor& counts) const {
  constexpr int kOneOutput = 2;
  constexpr int kGroupsOfRows = 0;
  if (stack.is_int8() && !rows.scales.present()) rows = quantized(context_, rows.values);
  // A single count is refused, but is also its own running sum.
  const int as_counts = local_experts_ > 1 ? 1 : 0;
  Tensor out = context_.scratch(context_.half(), {rows.count(), stack.values.dims[2]});
  context_.launch(aclnn::kGroupedMatmul, {rows.values}, {stack.values}, {}, {stack.scales}, {}, {},
                  {}, {rows.scales}, counts, {}, {}, {}, kOneOutput, kGroupsOfRows, as_counts, 0,
                  {}, 0, {out}, {}, {});
  return out;
}

Tensor AscendExperts::apply(const Rows& rows, const Tensor& counts) const {
  const Tensor hidden = swiglu_rows(context_, grouped_product(gate_up_, rows, counts));
  return grouped_product(down_, {hidden, {}}, counts);
}

Tensor AscendExperts::apply_shared(const Tensor& x) const {
  const Tensor hidden = swiglu_rows(context_, shared_gate_up_.value().product(x, context_.half()));
  return shared_down_.value().product(hidden, Type::kF32);
}

}  // namespace sluice::ascend
