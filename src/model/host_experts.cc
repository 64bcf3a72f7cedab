#include "model/host_experts.h"

namespace sluice {

HostExperts::HostExperts(Backend& device, const ModelSpec& spec, int max_rows)
    : device_ops_(*device.ops),
      host_(*device.host),
      hidden_size_(spec.hidden_size),
      rows_(static_cast<size_t>(max_rows) * spec.hidden_size),
      input_(host_.ops->make_buffer(BufferKind::kMatrixInput, hidden_size_)),
      residual_(host_.ops->make_buffer(BufferKind::kResidual, hidden_size_)),
      routing_(host_.ops->make_routing(spec.moe)) {}

void HostExperts::run(const ForwardBatch& batch, Router& router, const Experts& experts,
                      const Buffer& input, FunctionRef<const Buffer*()> queue_shared,
                      const ResidualAdd& add) {
  const std::span rows = std::span(rows_).first(static_cast<size_t>(batch.rows) * hidden_size_);
  input.read(0, rows);
  input_->write(hidden_size_, rows);
  add.residual.read(0, rows);
  residual_->write(hidden_size_, rows);
  const Buffer* shared_results = queue_shared();

  const ForwardBatch on_host = {batch.step, batch.rows};
  host_.ops->route(on_host, router, *input_, *routing_);
  host_.experts->dispatch_ffn_combine(on_host, experts, {*input_, *routing_, shared_results},
                                      {*residual_, add.scale});

  residual_->read(0, rows);
  add.residual.overwrite(0, rows);
  if (add.norm != nullptr) device_ops_.norm(batch, *add.norm, add.residual, *add.normed);
}

}  // namespace sluice
