#pragma once

#include <vector>

#include "backend/backend.h"
#include "spec/partition.h"

namespace sluice {

// The decoder's ops whose results the ranks of a group must put together. Each rank computes its
// own outputs of a matrix, and all hold the whole residual. For one rank, each is the plain op.
class TensorParallel {
 public:
  TensorParallel(Backend& backend, const ModelSpec& spec, int tp_size);

  bool is_divided() const { return partitions_.size() > 1; }
  const Partition& partition() const { return partitions_[rank_]; }

  void embed(const ForwardBatch& batch, const Linear& table, float scale, Buffer& residual);
  // `own` has this rank's `columns`. The result has all of them, until the next call.
  const Buffer& gather(const ForwardBatch& batch, Range Partition::*columns, const Buffer& own);
  void add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                  const ResidualAdd& add);
  // The shared expert's last matrix. Returns the results of this rank's tokens, in `spare`.
  const Buffer& shared_results(const ForwardBatch& batch, const Linear& down, const Buffer& in,
                               Buffer& spare);
  // The ranks divide the tokens for the experts: `run` gets this rank's and where they begin, and
  // adds to their residual.
  using Experts = FunctionRef<void(const ForwardBatch&, int first_row, const ResidualAdd&)>;
  void on_own_tokens(const ForwardBatch& batch, const ResidualAdd& add, Experts run);
  // Only the group's first rank, which samples, gets them.
  void logits(const ForwardBatch& batch, const Linear& head, int wanted_tokens, const Buffer& in,
              float scale, Buffer& out);

 private:
  Gather by_columns(int rows, Range Partition::*columns);
  // Rank r has part r + shift of the rows.
  Gather by_rows(int rows, int shift = 0);

  Ops& ops_;
  Collectives* collectives_;
  std::vector<Partition> partitions_;
  int rank_;
  std::vector<Piece> pieces_;  // of the latest Gather

  Owned<Buffer> gathered_;  // a matrix's input
  Owned<Buffer> part_;      // these three are residuals
  Owned<Buffer> branch_;
  Owned<Buffer> embedded_;
  Owned<Buffer> shared_results_;
  Owned<Buffer> own_logits_;
};

}  // namespace sluice
