#include "model/residual.h"

#include <array>

namespace sluice {

BlockInput::BlockInput(Backend& backend, const ModelSpec& spec, const InputWeights& weights) {
  if (spec.hyper.streams > 0) {
    hyper_connection = backend.streams->load_hyper_connection(spec.hyper, weights);
  } else {
    norm = backend.ops->load_norm(weights.norm, spec.norm_eps);
  }
}

void BlockInput::add_ple(Backend& backend, const ModelSpec& spec, const PleWeights& weights,
                         const Plan& plan) {
  ngrams = std::make_unique<NgramEmbedding>(spec.ple, weights, plan.ngram_table.in_memory,
                                            plan.limits.max_batched_tokens);
  ple_in = backend.ops->load_linear(std::array{weights.key, weights.value});
  ple = backend.streams->load_ple(spec.hyper, spec.ple, weights, *backend.cache);
}

Residual::Residual(Backend& backend, const ModelSpec& spec, Buffer& spare_input,
                   Buffer& spare_projection)
    : ops_(*backend.ops),
      stream_ops_(backend.streams.get()),
      stream_count_(spec.hyper.streams),
      spare_input_(spare_input),
      spare_projection_(spare_projection),
      sum_(ops_.make_buffer(BufferKind::kResidual, spec.hidden_size)) {
  if (stream_count_ == 0) return;
  streams_ = ops_.make_buffer(BufferKind::kResidual, spec.hyper.width());
  injection_ = ops_.make_buffer(BufferKind::kResidual, stream_count_);
  mixed_ = ops_.make_buffer(BufferKind::kResidual, spec.hidden_size);
}

void Residual::start(const ForwardBatch& batch, BlockInput& next, Buffer& out) {
  if (!streams_) return ops_.norm(batch, *next.norm, *sum_, out);
  stream_ops_->expand(batch, stream_count_, *sum_, {*streams_, *injection_});
  mix(batch, next, out);
}

void Residual::add(const ForwardBatch& batch, float scale, BlockInput& next, Buffer& out,
                   Branch branch) {
  if (!streams_) return branch({*sum_, scale, next.norm.get(), &out});
  branch({*sum_, scale});
  stream_ops_->combine(batch, *sum_, {*streams_, *injection_});
  mix(batch, next, out);
}

void Residual::mix(const ForwardBatch& batch, BlockInput& next, Buffer& out) {
  const Streams streams = {*streams_, *injection_};
  if (next.ple) {
    next.ngrams->write(spare_input_);
    ops_.linear(batch, *next.ple_in, spare_input_, 1, spare_projection_);
    stream_ops_->ple(batch, *next.ple, spare_projection_, streams);
  }
  stream_ops_->mix(batch, *next.hyper_connection, streams, *mixed_);
  stream_ops_->copy_input(batch, *mixed_, 0, out);
}

void Residual::repeat_input(const ForwardBatch& own, int first_row, const Buffer& own_sum,
                            const BlockInput& latest, Buffer& out) {
  streams_ ? stream_ops_->copy_input(own, *mixed_, first_row, out)
           : ops_.norm(own, *latest.norm, own_sum, out);
}

void Residual::project(const ForwardBatch& batch, const Linear& linear, const Buffer& in) {
  stream_ops_->project(batch, linear, in, {*streams_, *injection_});
}

int Residual::keep_output_rows(const ForwardBatch& batch, Buffer& mixed) {
  if (streams_) ops_.keep_output_rows(batch, *streams_, *injection_);
  return ops_.keep_output_rows(batch, mixed, *sum_);
}

}  // namespace sluice
