#include "backend/ascend/ascend_backend.h"

#include <algorithm>
#include <optional>

#include "backend/ascend/attention.h"
#include "backend/ascend/exchange.h"
#include "backend/ascend/gated_delta.h"
#include "backend/ascend/rates.h"
#include "backend/ascend/sampler.h"

namespace sluice::ascend {
namespace {

// Rows are packed at the width that was last written, since the operators want them contiguous.
struct AscendBuffer : Buffer {
  Tensor rows(int64_t count) const {
    return Tensor::over(memory.data(), memory.type, {count, cols});
  }

  Tensor memory;
  int64_t cols = 0;
  bool row_per_output = false;
};

struct AscendNorm : Norm {
  Tensor weight;
  float eps = 0;
};

const AscendBuffer& own(const Buffer& buffer) { return static_cast<const AscendBuffer&>(buffer); }
const AscendLinear& own(const Linear& linear) { return static_cast<const AscendLinear&>(linear); }

class AscendBackend : public Backend {
 public:
  AscendBackend(const Plan& plan, Transport* transport)
      : context_(plan, transport), exchange_(context_, transport) {}

  Owned<Buffer> make_buffer(BufferKind kind, int max_cols) override {
    const Limits& limits = context().plan().limits;
    const bool is_f32 = kind == BufferKind::kResidual || kind == BufferKind::kLogits;
    auto buffer = std::make_unique<AscendBuffer>();
    buffer->row_per_output = has_row_per_output(kind);
    buffer->cols = max_cols;
    buffer->memory = context_.allocate(
        is_f32 ? Type::kF32 : context_.half(),
        {buffer->row_per_output ? limits.max_outputs : limits.max_batched_tokens, max_cols});
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<AscendRouting>(context(), spec);
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<AscendNorm>();
    norm->weight = load_vector(context(), weight);
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    return std::make_unique<AscendLinear>(context(), packer(), parts);
  }

  Owned<Attention> load_attention(const AttentionSpec& spec,
                                  const AttentionWeights& weights) override {
    if (!causal_mask_.present()) causal_mask_ = make_causal_mask(context());
    return std::make_unique<AscendAttention>(context(), spec, weights, causal_mask_);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights) override {
    return std::make_unique<AscendGatedDelta>(context(), spec, weights);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<AscendRouter>(context(), packer(), spec, weights);
  }

  Owned<Experts> load_experts(const MoeSpec& spec, const MoeWeights& weights,
                              const Placement& placement) override {
    return std::make_unique<AscendExperts>(context(), packer(), spec, weights, placement,
                                           exchange_.rank());
  }

  void run(const Step& step, const void* /*program*/, FunctionRef<void()> forward) override {
    packer_.reset();
    context().begin_step();
    step_ = &step;
    attention_tables_.reset();
    delta_tables_.reset();
    forward();
  }

  void embed(const Linear& table, float scale, Buffer& residual) override {
    write_rows(residual, own(table).inputs(), [&](const Tensor& out) {
      own(table).embed(context_.table(step_->tokens), scale, out);
    });
  }

  void norm(const Norm& norm, const Buffer& residual, Buffer& normed) override {
    const auto& layer = static_cast<const AscendNorm&>(norm);
    write_rows(normed, own(residual).cols, [&](const Tensor& out) {
      Tensor x = rows_of(residual);
      if (out.dims[0] < x.dims[0]) x = select_rows(context_, x, context_.table(step_->output_rows));
      context_.launch(aclnn::kCopy, out, rms_norm(context_, x, layer.weight, layer.eps));
    });
  }

  void carry(const Norm& norm, const Buffer& from, Buffer& to) override {
    const auto& layer = static_cast<const AscendNorm&>(norm);
    write_rows(to, own(from).cols, [&](const Tensor& out) {
      const Tensor earlier = own(from).rows(std::ranges::max(step_->carried_rows) + 1);
      const Tensor x = select_rows(context_, earlier, context_.table(step_->carried_rows));
      context_.launch(aclnn::kCopy, out, rms_norm(context_, x, layer.weight, layer.eps));
    });
  }

  void linear(const Linear& linear, const Buffer& in, float scale, Buffer& projected) override {
    write_rows(projected, own(linear).outputs(),
               [&](const Tensor& out) { own(linear).apply(rows_of(in), scale, out); });
  }

  void add_linear(const Linear& linear, const Buffer& in, float scale, Buffer& residual) override {
    write_rows(residual, own(linear).outputs(), [&](const Tensor& sum) {
      accumulate(context_, own(linear).product(rows_of(in), own(linear).widest_type()), scale, sum);
    });
  }

  void swiglu(Buffer& projected, Buffer& mixed) override {
    write_rows(mixed, own(projected).cols / 2, [&](const Tensor& out) {
      context_.launch(aclnn::kSwiGlu, rows_of(projected), -1, out);
    });
  }

  void attention(Attention& attention, Buffer& projected, Buffer& mixed) override {
    auto& layer = static_cast<AscendAttention&>(attention);
    write_rows(mixed, layer.spec().output_width(), [&](const Tensor& out) {
      if (!attention_tables_) attention_tables_.emplace(context_, layer.spec(), *step_);
      layer.apply(*attention_tables_, rows_of(projected), out);
    });
  }

  void gated_delta(GatedDelta& delta, Buffer& projected, Buffer& mixed) override {
    auto& layer = static_cast<AscendGatedDelta&>(delta);
    write_rows(mixed, layer.spec().output_width(), [&](const Tensor& out) {
      if (!delta_tables_) delta_tables_.emplace(context_, layer.spec(), *step_);
      layer.apply(*delta_tables_, rows_of(projected), out);
    });
  }

  void route(Router& router, const Buffer& in, Routing& routing) override {
    if (step_->rows() == 0) return;
    const Context::Scope scope(context_);
    static_cast<AscendRouter&>(router).route(rows_of(in), static_cast<AscendRouting&>(routing));
  }

  void dispatch_ffn_combine(const Experts& experts, const Buffer& in, const Routing& routing,
                            float scale, Buffer& residual) override {
    const auto& layer = static_cast<const AscendExperts&>(experts);
    const auto& choices = static_cast<const AscendRouting&>(routing);
    exchange_.run(layer, rows_of(in), choices, step_->most_rows, scale, rows_of(residual));
    if (step_->rows() > 0)
      layer.add_shared(rows_of(in), choices.shared_weights, scale, rows_of(residual));
  }

  void copy_page(Attention& layer, const PageCopy& copy) override {
    context_.stream().make_current();
    static_cast<AscendAttention&>(layer).copy_page(copy);
  }

  void sample(Buffer& logits, std::span<const SampleRequest> requests,
              std::span<Token> tokens) override {
    if (requests.empty()) return;
    sample_rows(context(), own(logits).rows(std::ssize(requests)), requests, tokens);
  }

  void read(const Buffer& buffer, int first_row, std::span<float> values) override {
    if (values.empty()) return;
    const Context::Scope scope(context());
    const int64_t count = std::ssize(values) / own(buffer).cols;
    const Tensor rows = own(buffer).rows(first_row + count).rows(first_row, count);
    context_.download(converted(context_, rows, Type::kF32), values.data());
  }

  void write(Buffer& buffer, int cols, std::span<const float> values) override {
    static_cast<AscendBuffer&>(buffer).cols = cols;
    const Tensor rows = own(buffer).rows(std::ssize(values) / cols);
    context().launch(aclnn::kCopy, rows, context().table(Type::kF32, rows.dims, values.data()));
  }

  void write_routing(Routing& routing, std::span<const int32_t> experts,
                     std::span<const float> weights) override {
    static_cast<AscendRouting&>(routing).write(context(), experts, weights);
  }

  std::vector<int64_t> expert_load(const Router& router) override {
    context_.stream().make_current();
    return static_cast<const AscendRouter&>(router).load();
  }

  DeviceRates measure_rates() override { return ascend::measure_rates(context()); }

 private:
  // For calls from outside `run`, which may come on another thread than the last.
  Context& context() {
    context_.stream().make_current();
    return context_;
  }

  // Its threads and its buffer go with the first step.
  Packer& packer() {
    if (packer_ == nullptr) packer_ = std::make_unique<Packer>(context_);
    return *packer_;
  }

  Tensor rows_of(const Buffer& buffer) const {
    return own(buffer).rows(own(buffer).row_per_output ? step_->outputs() : step_->rows());
  }

  // Sets the buffer's width, and has `op` fill it unless it has no rows in this step.
  void write_rows(Buffer& buffer, int64_t cols, FunctionRef<void(const Tensor&)> op) {
    static_cast<AscendBuffer&>(buffer).cols = cols;
    const Tensor out = rows_of(buffer);
    const Context::Scope scope(context_);
    if (out.dims[0] > 0) op(out);
  }

  Context context_;
  Exchange exchange_;
  std::unique_ptr<Packer> packer_;
  Tensor causal_mask_;
  const Step* step_ = nullptr;
  // Made for the first layer of their kind, and used by all.
  std::optional<AttentionTables> attention_tables_;
  std::optional<DeltaTables> delta_tables_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Plan& plan, Transport* transport) {
  return std::make_unique<AscendBackend>(plan, transport);
}

}  // namespace sluice::ascend
