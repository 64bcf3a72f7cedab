#pragma once

#include <memory>

#include "backend/ascend/communicator.h"
#include "backend/ascend/experts.h"
#include "backend/ascend/router.h"

namespace sluice::ascend {

// Takes tokens to their routed experts and back, in the way that the plan chose.
class Exchange {
 public:
  // `transport` joins the ranks, if there are several.
  Exchange(Context& context, Transport* transport);

  int rank() const { return rank_; }

  // residual += scale * the weighted sum of each row's routed experts. Every rank must call it,
  // with the same `most_rows`.
  void run(const AscendExperts& experts, const Tensor& x, const AscendRouting& routing,
           int most_rows, float scale, const Tensor& residual);

 private:
  // A rank's part in one call of an operator. It has at least one row.
  struct Round {
    const AscendExperts& experts;
    Tensor x, seats, weights;
    int64_t most_rows;  // of any rank
    bool int8_wire;

    int64_t rows() const { return x.dims[0]; }
    int64_t top_k() const { return seats.dims[1]; }
  };
  // The (token, slot) pairs in order of seat.
  struct Sorted {
    Rows rows;
    Tensor row_of_pair;  // -1 outside the seats that were asked for
    Tensor counts;
  };

  Round padded(const Round& round, int64_t rows);
  int64_t most_arrivals(const Round& round) const;
  Sorted sort_by_seat(const Round& round, int first_seat, int seats, bool quantizes);
  Tensor weighted_sum(const Tensor& results, const Tensor& row_of_pair, const Tensor& weights);

  // Each returns the weighted sums, [rows or more, hidden].
  Tensor alone(const Round& round);
  Tensor fused(const Round& round);
  Tensor dispatch_and_combine(const Round& round);
  Tensor gather_all(const Round& own);
  Tensor all_to_all(const Round& round);

  Context& context_;
  int rank_;
  int ranks_;
  // The operators that communicate allow nothing else in their group.
  std::unique_ptr<Communicator> for_operators_;
  std::unique_ptr<Communicator> for_collectives_;
};

}  // namespace sluice::ascend
