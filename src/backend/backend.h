#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/op_times.h"
#include "base/function_ref.h"
#include "checkpoint/model_weights.h"
#include "moe/exchange_log.h"
#include "spec/dispatch.h"
#include "spec/model_spec.h"
#include "spec/step.h"

namespace sluice {

// Something that a back end made and alone can look inside. It must not outlive its back end.
struct Handle {
  virtual ~Handle() = default;
};

struct Buffer : Handle {};      // activations: [rows of the step, columns]
struct Norm : Handle {};        // an RMS norm's weight and epsilon
struct Linear : Handle {};      // packed matrices that share an input
struct Attention : Handle {};   // one layer's q and k norms, and its KV pages
struct GatedDelta : Handle {};  // one layer's convolution, gates and norm, and its state slots
struct Router : Handle {};      // one layer's router and shared-expert gate
struct Experts : Handle {};     // one layer's experts, the shared one included
struct Routing : Handle {};     // per token: its experts and their weights

template <typename T>
using Owned = std::unique_ptr<T>;

// What a buffer is for, which lets each back end choose its dtype.
enum class BufferKind {
  kResidual,     // a row per token, FP32
  kMatrixInput,  // a row per token; feeds `linear`, `route` or `dispatch_ffn_combine`
  kProjection,   // a row per token; comes out of `linear`
  kHeadInput,    // a row per output; feeds `linear`
  kLogits,       // a row per output, FP32
};

constexpr bool has_row_per_output(BufferKind kind) {
  return kind == BufferKind::kHeadInput || kind == BufferKind::kLogits;
}

// The best rates that a device reaches on loops that do nothing else. A multiply-add is two ops.
struct DeviceRates {
  double bytes_per_second = 0;
  double int8_ops_per_second = 0;
  double float_ops_per_second = 0;
};

// A device. It owns all device memory, takes it while loading, and may queue the work of a step.
// backend/reference is the specification of every op. One thread calls it at a time.
//
// An op sets the width of the buffer that it writes, so a buffer can serve for rows of any width
// up to the one that it was made for. A row that is not finite harms no other sequence.
class Backend {
 public:
  virtual ~Backend() = default;

  // Loading. Each weight is computed in its `format`.
  virtual Owned<Buffer> make_buffer(BufferKind kind, int max_cols) = 0;
  virtual Owned<Routing> make_routing(const MoeSpec& spec) = 0;
  virtual Owned<Norm> load_norm(const Weight& weight, float eps) = 0;
  // The outputs of the parts stand side by side. Their formats may differ.
  virtual Owned<Linear> load_linear(std::span<const Weight> parts) = 0;
  // For `embed` alone.
  virtual Owned<Linear> load_table(const Weight& weight) { return load_linear({&weight, 1}); }
  virtual Owned<Attention> load_attention(const AttentionSpec& spec,
                                          const AttentionWeights& weights) = 0;
  virtual Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec,
                                             const DeltaWeights& weights) = 0;
  virtual Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) = 0;
  // Reads only the experts that this rank holds.
  virtual Owned<Experts> load_experts(const MoeSpec& spec, const MoeWeights& weights,
                                      const Placement& placement) = 0;

  // Runs the ops that `forward` calls, on this step. Calls that share a non-null `program` promise
  // the same ops on the same handles, so a back end may record them once and replay them.
  virtual void run(const Step& step, const void* program, FunctionRef<void()> forward) = 0;

  // Ops, only inside `run`.
  // residual = scale * the row of each token in `table`, a Linear of one part.
  virtual void embed(const Linear& table, float scale, Buffer& residual) = 0;
  // Takes only the step's output rows if `out` has a row per output.
  virtual void norm(const Norm& norm, const Buffer& residual, Buffer& out) = 0;
  // Row i of `to` is the norm of row `carried_rows[i]` of `from`, which an earlier step wrote. Both
  // are residuals.
  virtual void carry(const Norm& norm, const Buffer& from, Buffer& to) = 0;
  // out = scale * (W in + bias). A rotated part rotates each row of `in`. One that
  // `takes_int8_rows` then quantises it by `quantize_int8`, and other 4-bit parts do so for each
  // kScaleBlock inputs.
  virtual void linear(const Linear& linear, const Buffer& in, float scale, Buffer& out) = 0;
  // residual += scale * (W in + bias).
  virtual void add_linear(const Linear& linear, const Buffer& in, float scale,
                          Buffer& residual) = 0;
  // Each of the next three may overwrite `projected`.
  // out = silu(gate) * up, from rows of [gate | up].
  virtual void swiglu(Buffer& projected, Buffer& out) = 0;
  // Norms, RoPE, the KV write, causal attention and the output gate. A kDraftKeys pass needs
  // no more than the write.
  virtual void attention(Attention& layer, Buffer& projected, Buffer& out) = 0;
  // The convolution, the delta rule and the gated norm; reads and writes the step's state slots.
  virtual void gated_delta(GatedDelta& layer, Buffer& projected, Buffer& out) = 0;
  // Says, before the last layer, that only its caches and the step's output rows matter from here
  // on. A device may then leave out the other rows, and not count their routes.
  virtual void narrow_to_outputs() {}
  // Slots are in order of probability, ties to the lower expert. A row that is not finite gets -1.
  virtual void route(Router& router, const Buffer& in, Routing& routing) = 0;
  // residual += scale * the weighted sum of each token's experts. The input is rounded to BF16;
  // each expert's row is rounded to BF16; rows are weighted and summed in FP32 in slot order.
  virtual void dispatch_ffn_combine(const Experts& experts, const Buffer& in,
                                    const Routing& routing, float scale, Buffer& residual) = 0;

  // Between runs. It may be queued.
  virtual void copy_page(Attention& layer, const PageCopy& copy) = 0;

  // After `run`. Each waits for the work that it needs.
  // One token for each request, from the row of `logits` with its index, which it may overwrite.
  virtual void sample(Buffer& logits, std::span<const SampleRequest> requests,
                      std::span<Token> tokens) = 0;
  // Copies whole rows out, as many as fill `values`.
  virtual void read(const Buffer& buffer, int first_row, std::span<float> values) = 0;
  // Sets the first rows of a buffer, each `cols` wide.
  virtual void write(Buffer& buffer, int cols, std::span<const float> values) = 0;
  // Sets the first tokens' experts and weights, each [tokens, slots]. Expert -1 is skipped.
  virtual void write_routing(Routing& routing, std::span<const int32_t> experts,
                             std::span<const float> weights) = 0;
  // Null if the device keeps none.
  virtual ExchangeLog* exchange_log() { return nullptr; }
  // Since loading. Null if the device queues its work.
  virtual const ByOp<double>* op_seconds() const { return nullptr; }
  // Tokens routed to each expert since loading.
  virtual std::vector<int64_t> expert_load(const Router& router) = 0;

  // Takes a second or two, and memory of its own.
  virtual DeviceRates measure_rates() = 0;
};

}  // namespace sluice
