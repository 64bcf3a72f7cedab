#include "backend/ascend/ascend_backend.h"

#include <algorithm>
#include <optional>

#include "backend/host_sampler.h"
#include "backend/ascend/attention.h"
#include "backend/ascend/exchange.h"
#include "backend/ascend/gated_delta.h"
#include "backend/ascend/rates.h"
#include "backend/ascend/sampler.h"

namespace sluice::ascend {
namespace {

// Rows are packed at the width that was last written, since the operators want them contiguous.
struct AscendBuffer : Buffer {
  AscendBuffer(Context& shared, BufferKind purpose) : context(shared), kind(purpose) {}

  Tensor rows(int64_t count) const {
    return Tensor::over(memory.data(), memory.type, {count, cols});
  }

  void read(int first_row, std::span<float> values) const override {
    if (values.empty()) return;
    context.stream().make_current();
    const Context::Scope scope(context);
    const int64_t count = std::ssize(values) / cols;
    const Tensor wanted = rows(first_row + count).rows(first_row, count);
    context.download(converted(context, wanted, Type::kF32), values.data());
  }

  void write(int width, std::span<const float> values) override {
    context.stream().make_current();
    cols = width;
    const Tensor written = rows(std::ssize(values) / cols);
    context.launch(aclnn::kCopy, written, context.table(Type::kF32, written.dims, values.data()));
  }

  Context& context;
  BufferKind kind;
  Tensor memory;
  int64_t cols = 0;
};

struct AscendNorm : Norm {
  Tensor weight;
  float eps = 0;
};

const AscendBuffer& own(const Buffer& buffer) { return static_cast<const AscendBuffer&>(buffer); }
const AscendLinear& own(const Linear& linear) { return static_cast<const AscendLinear&>(linear); }

// Each is made for the first layer of its kind, and used by all.
struct AscendMetadata : Handle {
  std::optional<AttentionTables> attention;
  std::optional<DeltaTables> delta;
};

struct PackingContext : Context {
  using Context::Context;

  // For calls from outside a batch, which may come on another thread than the last.
  Context& current() {
    stream().make_current();
    return *this;
  }

  Packer& packer() {
    if (loading == nullptr) loading = std::make_unique<Packer>(*this);
    return *loading;
  }

  std::unique_ptr<Packer> loading;  // its threads and its buffer go with the first step
};

Tensor rows_of(const ForwardBatch& batch, const Buffer& buffer) {
  return own(buffer).rows(batch.rows_of(own(buffer).kind));
}

// Sets the buffer's width, and has `op` fill it unless it has no rows in this batch.
void write_rows(const ForwardBatch& batch, Buffer& buffer, int64_t cols,
                FunctionRef<void(const Tensor&)> op) {
  static_cast<AscendBuffer&>(buffer).cols = cols;
  const Tensor out = rows_of(batch, buffer);
  const Context::Scope scope(own(buffer).context);
  if (out.dims[0] > 0) op(out);
}

void apply_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
                Buffer& normed) {
  Context& context = own(normed).context;
  const auto& layer = static_cast<const AscendNorm&>(norm);
  write_rows(batch, normed, own(residual).cols, [&](const Tensor& out) {
    Tensor x = rows_of(batch, residual);
    if (out.dims[0] < x.dims[0]) x = select_rows(context, x, context.table(batch.step.output_rows));
    context.launch(aclnn::kCopy, out, rms_norm(context, x, layer.weight, layer.eps));
  });
}

class AscendOps : public Ops {
 public:
  explicit AscendOps(PackingContext& context) : context_(context) {}

  Owned<Buffer> make_buffer(BufferKind kind, int max_cols) override {
    const Limits& limits = context_.current().plan().limits;
    const bool is_f32 = kind == BufferKind::kResidual || kind == BufferKind::kLogits;
    auto buffer = std::make_unique<AscendBuffer>(context_, kind);
    buffer->cols = max_cols;
    buffer->memory = context_.allocate(
        is_f32 ? Type::kF32 : context_.half(),
        {has_row_per_output(kind) ? limits.max_outputs : limits.max_batched_tokens, max_cols});
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<AscendRouting>(context_.current(), spec);
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<AscendNorm>();
    norm->weight = load_vector(context_.current(), weight);
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    return std::make_unique<AscendLinear>(context_.current(), context_.packer(), parts);
  }

  Owned<Attention> load_attention(const AttentionSpec& spec, const AttentionWeights& weights,
                                  CacheStore& cache) override {
    if (!causal_mask_.present()) causal_mask_ = make_causal_mask(context_.current());
    return std::make_unique<AscendAttention>(context_.current(), spec, weights, cache,
                                             causal_mask_);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights,
                                     CacheStore& cache) override {
    return std::make_unique<AscendGatedDelta>(context_.current(), spec, weights, cache);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<AscendRouter>(context_.current(), context_.packer(), spec, weights);
  }

  void run(const Step& step, const void* /*graph_key*/, Forward forward) override {
    context_.loading.reset();
    context_.current().begin_step();
    AscendMetadata metadata;
    forward({step, step.rows(), &metadata});
  }

  void embed(const ForwardBatch& batch, const Linear& table, float scale,
             Buffer& residual) override {
    write_rows(batch, residual, own(table).inputs(), [&](const Tensor& out) {
      own(table).embed(context_.table(batch.step.tokens), scale, out);
    });
  }

  void norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
            Buffer& normed) override {
    apply_norm(batch, norm, residual, normed);
  }

  void gather_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& from,
                   Buffer& to) override {
    const auto& layer = static_cast<const AscendNorm&>(norm);
    write_rows(batch, to, own(from).cols, [&](const Tensor& out) {
      const Tensor earlier = own(from).rows(std::ranges::max(batch.step.hidden_rows) + 1);
      const Tensor x = select_rows(context_, earlier, context_.table(batch.step.hidden_rows));
      context_.launch(aclnn::kCopy, out, rms_norm(context_, x, layer.weight, layer.eps));
    });
  }

  void linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in, float scale,
              Buffer& projected) override {
    write_rows(batch, projected, own(linear).outputs(),
               [&](const Tensor& out) { own(linear).apply(rows_of(batch, in), scale, out); });
  }

  void add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                  const ResidualAdd& add) override {
    write_rows(batch, add.residual, own(linear).outputs(), [&](const Tensor& sum) {
      const Tensor product = own(linear).product(rows_of(batch, in), own(linear).widest_type());
      accumulate(context_, product, add.scale, sum);
    });
    if (add.norm != nullptr) apply_norm(batch, *add.norm, add.residual, *add.normed);
  }

  void swiglu(const ForwardBatch& batch, Buffer& projected, Buffer& mixed) override {
    write_rows(batch, mixed, own(projected).cols / 2, [&](const Tensor& out) {
      context_.launch(aclnn::kSwiGlu, rows_of(batch, projected), -1, out);
    });
  }

  void attention(const ForwardBatch& batch, Attention& attention, Buffer& projected,
                 bool /*only_outputs*/, Buffer& mixed) override {
    auto& layer = static_cast<AscendAttention&>(attention);
    write_rows(batch, mixed, layer.spec().output_width(), [&](const Tensor& out) {
      auto& tables = static_cast<AscendMetadata*>(batch.metadata)->attention;
      if (!tables) tables.emplace(context_, layer.spec(), batch.step);
      layer.apply(*tables, rows_of(batch, projected), out);
    });
  }

  void gated_delta(const ForwardBatch& batch, GatedDelta& delta, Buffer& projected,
                   Buffer& mixed) override {
    auto& layer = static_cast<AscendGatedDelta&>(delta);
    write_rows(batch, mixed, layer.spec().output_width(), [&](const Tensor& out) {
      auto& tables = static_cast<AscendMetadata*>(batch.metadata)->delta;
      if (!tables) tables.emplace(context_, layer.spec(), batch.step);
      layer.apply(*tables, rows_of(batch, projected), out);
    });
  }

  void route(const ForwardBatch& batch, Router& router, const Buffer& in,
             Routing& routing) override {
    if (batch.rows == 0) return;
    const Context::Scope scope(context_);
    static_cast<AscendRouter&>(router).route(rows_of(batch, in),
                                             static_cast<AscendRouting&>(routing));
  }

 private:
  PackingContext& context_;
  Tensor causal_mask_;
};

struct AscendExpertBackend : ExpertBackend {
  AscendExpertBackend(PackingContext& shared, Transport* transport)
      : context(shared), exchange(shared, transport) {}

  Owned<Experts> load(const MoeSpec& spec, const MoeWeights& weights,
                      const Placement& placement) override {
    return std::make_unique<AscendExperts>(context.current(), context.packer(), spec, weights,
                                           placement, exchange.rank());
  }

  void dispatch_ffn_combine(const ForwardBatch& batch, const Experts& experts, const Buffer& in,
                            const Routing& routing, const ResidualAdd& add) override {
    const auto& layer = static_cast<const AscendExperts&>(experts);
    const auto& choices = static_cast<const AscendRouting&>(routing);
    const Tensor x = rows_of(batch, in);
    const Tensor residual = rows_of(batch, add.residual);
    exchange.run(layer, x, choices, batch.step.max_rank_rows, add.scale, residual);
    if (batch.rows > 0) layer.add_shared(x, choices.shared_weights, add.scale, residual);
    if (add.norm != nullptr) apply_norm(batch, *add.norm, add.residual, *add.normed);
  }

  PackingContext& context;
  Exchange exchange;
};

struct AscendSampler : HostSampler {
  void sample(Buffer& logits, std::span<const SamplingMetadata> requests,
              std::span<Token> tokens) override {
    own(logits).context.stream().make_current();
    sample_rows(own(logits).context, own(logits).rows(std::ssize(requests)), requests, tokens);
  }
};

struct AscendCacheStore : CacheStore {
  explicit AscendCacheStore(PackingContext& shared) : context(shared) {}

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    return context.current().zeros(Type::kInt8, {static_cast<int64_t>(bytes)}).owner;
  }

  void copy_bytes(std::byte* to, const std::byte* from, size_t bytes,
                  Direction direction) override {
    using enum acl::CopyKind;
    if (direction == Direction::kOnDevice)
      return context.current().queue_copy(to, from, bytes, kDeviceToDevice);
    context.current().synchronize();
    const acl::CopyKind kind = direction == Direction::kToHost ? kDeviceToHost : kHostToDevice;
    check(runtime().aclrtMemcpy(to, bytes, from, bytes, kind), "copying the cache");
  }

  PackingContext& context;
};

}  // namespace

Backend make_backend(const Plan& plan, Transport* transport) {
  const auto context = std::make_shared<PackingContext>(plan, transport);
  return {.context = context,
          .cache = std::make_unique<AscendCacheStore>(*context),
          .ops = std::make_unique<AscendOps>(*context),
          .sampler = std::make_unique<AscendSampler>(),
          .experts = std::make_unique<AscendExpertBackend>(*context, transport),
          .measure_rates = [&shared = *context] { return measure_rates(shared.current()); }};
}

}  // namespace sluice::ascend
