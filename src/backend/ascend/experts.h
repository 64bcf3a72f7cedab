#pragma once

#include <optional>

#include "backend/ascend/linear.h"

namespace sluice::ascend {

// One layer's experts on this rank.
//
// The operators want equally many experts on every rank, numbered rank by rank. So every rank has
// room for as many as the fullest one, and the router's logical ids are translated to physical
// ones.
class AscendExperts : public Experts {
 public:
  // One matrix of each physical expert.
  struct Stack {
    // NZ [physical experts, inputs, outputs], or for the fused kernel, [.., outputs, inputs] as it
    // is.
    Tensor values;
    Tensor scales;  // [physical experts, outputs], of INT8 only

    bool is_int8() const { return values.type == Type::kInt8; }
  };

  AscendExperts(Context& context, Packer& packer, const MoeSpec& spec, const MoeWeights& weights,
                const Placement& placement, int rank, bool fused);

  int local_experts() const { return local_experts_; }
  // Of the rows that the routed experts take and give, padded with zeros.
  int64_t row_width() const { return row_width_; }
  const Stack& gate_up() const { return gate_up_; }
  const Stack& down() const { return down_; }

  // Among the physical experts of all ranks.
  const Tensor& physical_ids() const { return physical_ids_; }
  Tensor physical_ids(const Tensor& experts) const;
  // The FFN of rows that are sorted by physical expert, with `counts` for each. Any further rows
  // give junk.
  Tensor apply(const Rows& rows, const Tensor& counts) const;
  // In FP32.
  Tensor apply_shared(const Tensor& x) const;

 private:
  Stack load_stack(Packer& packer, const Dims& dims, std::span<const Packer::Part> parts) const;
  Tensor grouped_product(const Stack& stack, Rows rows, const Tensor& counts) const;

  Context& context_;
  int local_experts_;
  int64_t row_width_;
  bool is_fused_;
  Stack gate_up_, down_;
  Tensor physical_ids_;
  bool is_in_order_ = true;  // so that they change nothing
  std::optional<AscendLinear> shared_gate_up_, shared_down_;
};

}  // namespace sluice::ascend
