#pragma once

#include <memory>

#include "backend/ascend/communicator.h"
#include "backend/ascend/experts.h"
#include "backend/ascend/router.h"

namespace sluice::ascend {

// Takes tokens to their routed experts and back, on CANN's operators and HCCL.
class Exchange {
 public:
  // `transport` joins the ranks, if there are several.
  Exchange(Context& context, Transport* transport);

  int rank() const { return rank_; }

  // residual += scale * the weighted sum of each row's routed experts. Every rank must call it,
  // with the same `max_rank_rows`.
  void run(const AscendExperts& experts, const Tensor& x, const AscendRouting& routing,
           int max_rank_rows, float scale, const Tensor& residual);

 private:
  // A rank's part in one call of an operator. It has at least one row.
  struct Call {
    const AscendExperts& experts;
    Tensor x, expert_ids, weights;
    int64_t max_rank_rows;  // of any rank
    bool int8_wire;

    int64_t rows() const { return x.dims[0]; }
    int64_t top_k() const { return expert_ids.dims[1]; }
  };
  // The (token, expert) pairs in order of physical expert.
  struct Sorted {
    Rows rows;
    Tensor row_of_pair;  // -1 outside the physical experts that were asked for
    Tensor counts;
  };

  Call padded(const Call& call, int64_t rows);
  int64_t max_arrivals(const Call& call) const;
  Sorted sort_by_expert(const Call& call, int first_expert, int local_experts, bool quantizes);
  Tensor weighted_sum(const Tensor& results, const Tensor& row_of_pair, const Tensor& weights);

  // Each returns the weighted sums, [rows or more, hidden].
  Tensor alone(const Call& call);
  Tensor dispatch_and_combine(const Call& call);
  Tensor gather_all(const Call& own);
  Tensor all_to_all(const Call& call);

  Context& context_;
  int rank_;
  int ranks_;
  // The operators that communicate allow nothing else in their group.
  std::unique_ptr<Communicator> for_operators_;
  std::unique_ptr<Communicator> for_collectives_;
};

}  // namespace sluice::ascend
