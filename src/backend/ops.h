#pragma once

#include "backend/cache_store.h"
#include "backend/handles.h"
#include "base/function_ref.h"
#include "checkpoint/model_weights.h"
#include "spec/partition.h"

namespace sluice {

enum class Gelu { kExact, kTanh };

// The model's arithmetic, apart from the experts. An op depends only on its arguments, and may be
// queued. backend/reference specifies each. A row that is not finite harms no other sequence.
class Ops {
 public:
  virtual ~Ops() = default;

  // Loading, which takes all the memory that the ops will need. A weight is computed in its
  // `format`.
  virtual Owned<Buffer> make_buffer(BufferKind kind, int max_cols) = 0;
  virtual Owned<Routing> make_routing(const MoeSpec& spec) = 0;
  // A layer norm if the weight has a bias, which `gather_norm` cannot take; or else an RMS norm.
  virtual Owned<Norm> load_norm(const Weight& weight, float eps) = 0;
  // The outputs of the parts stand side by side. Their formats may differ.
  virtual Owned<Linear> load_linear(std::span<const Weight> parts) = 0;
  // For `embed` alone.
  virtual Owned<Linear> load_table(const Weight& weight) { return load_linear({&weight, 1}); }
  virtual Owned<Attention> load_attention(const AttentionSpec& spec,
                                          const AttentionWeights& weights, CacheStore& cache) = 0;
  virtual Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights,
                                             CacheStore& cache) = 0;
  virtual Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) = 0;

  // Gives `forward` the step as a batch, which lasts for that call. Calls that share a non-null
  // `graph_key` promise the same ops on the same handles, so they may be recorded and replayed.
  using Forward = FunctionRef<void(const ForwardBatch&)>;
  virtual void run(const Step& step, const void* /*graph_key*/, Forward forward) {
    forward({step});
  }

  // residual = scale * the row of each token in `table`, a Linear of one part that holds the rows
  // of `tokens`. Any other token gets zeros.
  virtual void embed(const ForwardBatch& batch, const Linear& table, Range tokens, float scale,
                     Buffer& residual) = 0;
  // Takes only the output rows if `out` has a row per output.
  virtual void norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
                    Buffer& out) = 0;
  // Row i of `to` is the norm of row `hidden_rows[i]` of `from`. Both are residuals.
  virtual void gather_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& from,
                           Buffer& to) = 0;
  // out = scale * (W in + bias). A rotated part rotates each row of `in`. One that
  // `takes_int8_rows` then quantises it by `quantize_int8`, and other 4-bit parts do so for each
  // kScaleBlock inputs.
  virtual void linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                      float scale, Buffer& out) = 0;
  // The same, except that a device may give kForbidden for the outputs that are not `wanted`.
  virtual void partial_linear(const ForwardBatch& batch, const Linear& matrix, Range /*wanted*/,
                              const Buffer& in, float scale, Buffer& out) {
    linear(batch, matrix, in, scale, out);
  }
  // The same product as a branch.
  virtual void add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                          const ResidualAdd& add) = 0;
  virtual void gelu(const ForwardBatch& batch, Gelu form, const Buffer& projected, Buffer& out) = 0;
  // Each of the next three may overwrite `projected`.
  // out = silu(gate) * up, from rows of [gate | up].
  virtual void swiglu(const ForwardBatch& batch, Buffer& projected, Buffer& out) = 0;
  // Norms, RoPE, the KV write, any indexer, attention and the output gate. Of blocks that the
  // indexer scores equally, it prefers the earlier. With `only_outputs`, the rows
  // of `out` that are not outputs may be left undefined.
  virtual void attention(const ForwardBatch& batch, Attention& layer, Buffer& projected,
                         bool only_outputs, Buffer& out) = 0;
  // The convolution, the delta rule and the gated norm; reads and writes the step's state slots.
  virtual void gated_delta(const ForwardBatch& batch, GatedDelta& layer, Buffer& projected,
                           Buffer& out) = 0;
  // For when no mixer follows. A device may move the output rows of both buffers to the front and
  // drop the rest. Returns the `rows` of the batch that later ops must take.
  virtual int keep_output_rows(const ForwardBatch& batch, Buffer& /*mixed*/, Buffer& /*residual*/) {
    return batch.rows;
  }
  // Experts are in order of probability, ties to the lower one. A row that is not finite gets -1.
  virtual void route(const ForwardBatch& batch, Router& router, const Buffer& in,
                     Routing& routing) = 0;
};

}  // namespace sluice
