#pragma once

#include "backend/ops.h"

namespace sluice {

// A residual of several streams. Both buffers are residuals.
struct Streams {
  Buffer& values;     // [rows, streams, hidden]
  Buffer& injection;  // [rows, streams]: the weights with which the next branch joins them
};

// What a device adds to `Ops` for hyper-connections and PLE. Each `branch` and `mixed` is a
// residual of the hidden size.
class StreamOps {
 public:
  virtual ~StreamOps() = default;

  virtual Owned<HyperConnection> load_hyper_connection(const HyperConnectionSpec& spec,
                                                       const InputWeights& weights) = 0;
  virtual Owned<Ple> load_ple(const HyperConnectionSpec& streams, const PleSpec& spec,
                              const PleWeights& weights, CacheStore& cache) = 0;

  // These two leave `branch` zero, for the next block to add to.
  // Each of `count` streams becomes the branch.
  virtual void expand(const ForwardBatch& batch, int count, Buffer& branch,
                      const Streams& streams) = 0;
  // stream += its injection weight * the branch.
  virtual void combine(const ForwardBatch& batch, Buffer& branch, const Streams& streams) = 0;
  // With x the streams, each normed on its own, and n their number:
  //   mixed = the mean over the streams of x * sigmoid(up silu(down x / n))
  //   injection = 2 sigmoid(inject x / n), if the layer has that matrix
  virtual void mix(const ForwardBatch& batch, const HyperConnection& layer, const Streams& streams,
                   Buffer& mixed) = 0;
  // Makes a matrix's input of the rows from `first_row` on, or as `Ops::norm` of the output rows.
  virtual void copy_input(const ForwardBatch& batch, const Buffer& mixed, int first_row,
                          Buffer& out) = 0;
  // Each stream becomes the product of the matrix and that stream of `in`, with a weight of 1.
  virtual void project(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                       const Streams& streams) = 0;
  // From rows of [a key for each stream | value], which it may overwrite:
  //   gated = value * sigmoid(the signed root of norm(key) . norm(stream) / sqrt(hidden))
  //   stream += gated + silu(the convolution of norm(gated))
  // It reads and writes the step's state slots.
  virtual void ple(const ForwardBatch& batch, Ple& layer, Buffer& projected,
                   const Streams& streams) = 0;
};

}  // namespace sluice
