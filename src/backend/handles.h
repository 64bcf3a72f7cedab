#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "spec/step.h"

namespace sluice {

// Something that a back end made and alone can look inside. It must not outlive its back end.
struct Handle {
  virtual ~Handle() = default;
};

template <typename T>
using Owned = std::unique_ptr<T>;

// What a buffer is for, which lets each back end choose its dtype.
enum class BufferKind {
  kResidual,     // a row per token, FP32
  kMatrixInput,  // a row per token; feeds `linear`, `route` or `dispatch_ffn_combine`
  kExpertInput,  // the same in BF16, which only `norm` writes: as the shared expert takes it
  kProjection,   // a row per token; comes out of `linear`
  kHeadInput,    // a row per output; feeds `linear`
  kLogits,       // a row per output, FP32
};

constexpr bool has_row_per_output(BufferKind kind) {
  return kind == BufferKind::kHeadInput || kind == BufferKind::kLogits;
}

// Activations: [rows, columns]. An op sets the width of the buffer that it writes, up to the one
// that the buffer was made for. Its methods wait for queued work.
struct Buffer : Handle {
  // Copies whole rows out, as many as fill `values`.
  virtual void read(int first_row, std::span<float> values) const = 0;
  // Sets the first rows, each `cols` wide.
  virtual void write(int cols, std::span<const float> values) = 0;
  // Replaces whole rows of a residual.
  virtual void overwrite(int first_row, std::span<const float> values) = 0;
};

struct Norm : Handle {};        // a norm's weight, bias and epsilon
struct Linear : Handle {};      // packed matrices that share an input
struct Attention : Handle {};   // one layer's q and k norms, and its pool of KV pages
struct GatedDelta : Handle {};  // one layer's convolution, gates and norm, and its pool of states
struct HyperConnection : Handle {};  // a norm and the gates' matrices
struct Ple : Handle {};              // one layer's norms and convolution, and its pool of histories
struct Experts : Handle {};          // one layer's experts, the shared one included
struct Routing : Handle {};          // per token: its experts and their weights

// One layer's router and shared-expert gate.
struct Router : Handle {
  // Tokens routed to each expert since loading.
  virtual std::vector<int64_t> expert_load() const = 0;
};

// A step as the ops take it.
struct ForwardBatch {
  int rows_of(BufferKind kind) const { return has_row_per_output(kind) ? step.outputs() : rows; }

  const Step& step;
  int rows = step.rows();      // only the outputs after `keep_output_rows`
  Handle* metadata = nullptr;  // the back end's own form of the step
};

// How a branch joins the residual stream: residual += scale * the branch. The norm that follows, if
// one is given, is part of the op so that a device can fuse the two. It is as `Ops::norm`.
struct ResidualAdd {
  Buffer& residual;
  float scale = 1;
  const Norm* norm = nullptr;
  Buffer* normed = nullptr;
};

}  // namespace sluice
