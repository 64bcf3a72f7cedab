#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/ngram_embedding.h"
#include "plan/plan.h"

namespace sluice {

// What makes a block's input from the residual: a norm, or a hyper-connection that PLE may precede.
struct BlockInput {
  BlockInput() = default;
  BlockInput(Backend& backend, const ModelSpec& spec, const InputWeights& weights);
  void add_ple(Backend& backend, const ModelSpec& spec, const PleWeights& weights,
               const Plan& plan);

  Owned<Norm> norm;
  Owned<HyperConnection> hyper_connection;
  std::unique_ptr<NgramEmbedding> ngrams;
  Owned<Linear> ple_in;
  Owned<Ple> ple;
};

// The residual, whether it is plain or has several streams. Blocks see no difference: each adds its
// branch to `sum`. With streams, that holds nothing else, and is then injected into them.
class Residual {
 public:
  // PLE works in the two spare buffers, a matrix's input and a projection.
  Residual(Backend& backend, const ModelSpec& spec, Buffer& spare_input, Buffer& spare_projection);

  Buffer& sum() { return *sum_; }
  // Null if the residual is plain.
  const Buffer* streams() const { return streams_.get(); }

  // Call once the embeddings are in `sum`. These two end by making the next block's input.
  void start(const ForwardBatch& batch, BlockInput& next, Buffer& out);
  using Branch = FunctionRef<void(const ResidualAdd&)>;
  void add(const ForwardBatch& batch, float scale, BlockInput& next, Buffer& out, Branch branch);
  // The latest input once more, for the rows from `first_row` on. `own_sum` has those rows of
  // `sum`.
  void repeat_input(const ForwardBatch& own, int first_row, const Buffer& own_sum,
                    const BlockInput& latest, Buffer& out);
  // Starts each stream as the product of the matrix and that stream of `in`.
  void project(const ForwardBatch& batch, const Linear& linear, const Buffer& in);
  // As `Ops::keep_output_rows`.
  int keep_output_rows(const ForwardBatch& batch, Buffer& mixed);

 private:
  void mix(const ForwardBatch& batch, BlockInput& next, Buffer& out);

  Ops& ops_;
  StreamOps* stream_ops_;
  int stream_count_;
  Buffer& spare_input_;
  Buffer& spare_projection_;
  Owned<Buffer> sum_;
  Owned<Buffer> streams_;
  Owned<Buffer> injection_;
  Owned<Buffer> mixed_;
};

}  // namespace sluice
