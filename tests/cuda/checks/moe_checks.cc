#include <span>

#include "base/numbers.h"
#include "base/text.h"
#include "checkpoint/random_tensors.h"
#include "checks/moe_layers.h"

namespace sluice::checks {
namespace {

class MoeLayer {
 public:
  MoeLayer(const Target& target, const MoeShape& shape, DType format) : hidden_(shape.hidden) {
    const int max_rows = shape.batches.front();
    for (int page = 0; page < ceil_div(max_rows, kPageTokens); ++page) pages_.push_back(page);
    const Limits limits = {.max_model_len = max_rows,
                           .max_sequences = 1,
                           .max_batched_tokens = max_rows,
                           .max_outputs = 1,
                           .kv_pages = static_cast<int>(pages_.size()),
                           .state_slots = 1};
    backend_ = target.make_backend(plan_without_model(target.device, {}, limits));
    const MoeWeights weights = random_layer(shape, format);
    router_ = backend_.ops->load_router(shape.spec, weights);
    experts_ =
        backend_.experts->load(shape.spec, weights, Placement::contiguous(shape.spec.experts, 1));
    routing_ = backend_.ops->make_routing(shape.spec);
    in_ = backend_.ops->make_buffer(BufferKind::kMatrixInput, hidden_);
    residual_ = backend_.ops->make_buffer(BufferKind::kResidual, hidden_);
  }

  std::vector<float> operator()(std::span<const float> inputs) {
    const int rows = static_cast<int>(inputs.size()) / hidden_;
    Step step;
    step.add_sequence(std::vector<Token>(rows), 0, pages_, 0,
                      std::vector<StateWrite>{{rows - 1, 0}});

    std::vector<float> results(inputs.size());
    in_->write(hidden_, inputs);
    residual_->write(hidden_, results);
    backend_.ops->run(step, nullptr, [&](const ForwardBatch& batch) {
      backend_.ops->route(batch, *router_, *in_, *routing_);
      backend_.experts->dispatch_ffn_combine(batch, *experts_, {*in_, *routing_}, {*residual_});
    });
    residual_->read(0, results);
    return results;
  }

 private:
  int hidden_;
  std::vector<int32_t> pages_;
  Backend backend_;
  Owned<Router> router_;
  Owned<Experts> experts_;
  Owned<Routing> routing_;
  Owned<Buffer> in_;
  Owned<Buffer> residual_;
};

}  // namespace

void check_moe_batches(const Target& target, Size size, DType format, const Report& report) {
  const MoeShape shape = shape_of(size);
  MoeLayer layer(target, shape, format);
  const int max_rows = shape.batches.front();
  const std::vector<float> inputs =
      random_weight("inputs", Role::kVector, max_rows, shape.hidden, DType::kBf16, 1).read_floats();
  const std::vector<float> together = layer(inputs);

  // A smaller batch holds the last tokens, so they also move to other rows.
  for (const int rows : shape.batches) {
    const size_t count = static_cast<size_t>(rows) * shape.hidden;
    const std::vector<float> results = layer(std::span(inputs).last(count));
    const std::span expected = std::span(together).last(count);
    size_t differing = 0;
    size_t zeros = 0;
    for (size_t i = 0; i < count; ++i) {
      differing += results[i] != expected[i];
      zeros += results[i] == 0;
    }
    report({concat(dtype_name(format), " experts, ", rows, " of ", max_rows, " tokens"),
            differing == 0 && zeros < count,
            concat("of ", count, " values, ", differing, " differ and ", zeros, " are zero")});
  }
}

}  // namespace sluice::checks
