#include "backend/ascend/ascend_backend.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "backend/ascend/attention.h"
#include "backend/ascend/custom_delta.h"
#include "backend/ascend/exchange.h"
#include "backend/ascend/features.h"
#include "backend/ascend/fused_exchange.h"
#include "backend/ascend/rates.h"
#include "backend/ascend/sampler.h"
#include "backend/ascend/stock_delta.h"
#include "backend/host_sampler.h"
#include "comm/subgroup.h"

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
    cols = width;
    overwrite(0, values);
  }

  void overwrite(int first_row, std::span<const float> values) override {
    context.stream().make_current();
    const int64_t count = std::ssize(values) / cols;
    const Tensor written = rows(first_row + count).rows(first_row, count);
    context.launch(aclnn::kCopy, written, context.table(Type::kF32, written.dims, values.data()));
  }

  Context& context;
  BufferKind kind;
  Tensor memory;
  int64_t cols = 0;
};

struct AscendNorm : Norm {
  Tensor weight;
  Tensor bias;
  float eps = 0;
};

const AscendBuffer& own(const Buffer& buffer) { return static_cast<const AscendBuffer&>(buffer); }
const AscendLinear& own(const Linear& linear) { return static_cast<const AscendLinear&>(linear); }

// Each is made for the first layer of its kind, and used by all.
struct AscendMetadata : Handle {
  std::optional<AttentionTables> attention;
  Owned<Handle> delta;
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

// Sets the buffer's width, and has `op` fill it unless it has no rows in this batch. A graph's
// replay needs only the ops that read the step.
void write_rows(const ForwardBatch& batch, Buffer& buffer, int64_t cols,
                FunctionRef<void(const Tensor&)> op, bool reads_step = false) {
  static_cast<AscendBuffer&>(buffer).cols = cols;
  if (own(buffer).context.is_replaying() && !reads_step) return;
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
    context.launch(aclnn::kCopy, out,
                   layer.bias.present()
                       ? layer_norm(context, x, layer.weight, layer.bias, layer.eps)
                       : rms_norm(context, x, layer.weight, layer.eps));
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
    if (weight.bias) norm->bias = load_vector(context_, *weight.bias);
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
    if (CustomGatedDelta::takes(context_, spec))
      return std::make_unique<CustomGatedDelta>(context_.current(), spec, weights, cache);
    has_stock_delta_ = true;
    return std::make_unique<StockGatedDelta>(context_.current(), spec, weights, cache);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<AscendRouter>(context_.current(), context_.packer(), spec, weights);
  }

  void run(const Step& step, const void* graph_key, Forward forward) override {
    context_.loading.reset();
    context_.current().begin_step();
    AscendMetadata metadata;
    graphs_.run(key_of(step, graph_key), [&] { forward({step, step.rows(), &metadata}); });
  }

  void embed(const ForwardBatch& batch, const Linear& table, Range tokens, float scale,
             Buffer& residual) override {
    write_rows(
        batch, residual, own(table).inputs(),
        [&](const Tensor& out) { own(table).embed(batch.step.tokens, tokens, scale, out); },
        /*reads_step=*/tokens.size > 0);
  }

  void norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
            Buffer& normed) override {
    apply_norm(batch, norm, residual, normed);
  }

  void gather_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& from,
                   Buffer& to) override {
    const auto& layer = static_cast<const AscendNorm&>(norm);
    write_rows(
        batch, to, own(from).cols,
        [&](const Tensor& out) {
          const Tensor earlier = own(from).rows(own(from).memory.dims[0]);
          const Tensor x = select_rows(context_, earlier, context_.table(batch.step.hidden_rows));
          context_.launch(aclnn::kCopy, out, rms_norm(context_, x, layer.weight, layer.eps));
        },
        /*reads_step=*/true);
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

  void gelu(const ForwardBatch& batch, Gelu form, const Buffer& projected, Buffer& mixed) override {
    write_rows(batch, mixed, own(projected).cols, [&](const Tensor& out) {
      context_.launch(aclnn::kGelu, rows_of(batch, projected), form == Gelu::kTanh ? 1 : 0, out);
    });
  }

  void swiglu(const ForwardBatch& batch, Buffer& projected, Buffer& mixed) override {
    write_rows(batch, mixed, own(projected).cols / 2, [&](const Tensor& out) {
      context_.launch(aclnn::kSwiGlu, rows_of(batch, projected), -1, out);
    });
  }

  void attention(const ForwardBatch& batch, Attention& attention, Buffer& projected,
                 bool only_outputs, Buffer& mixed) override {
    auto& layer = static_cast<AscendAttention&>(attention);
    write_rows(
        batch, mixed, layer.spec().output_width(),
        [&](const Tensor& out) {
          auto& tables = static_cast<AscendMetadata*>(batch.metadata)->attention;
          if (!tables) tables.emplace(context_, layer.spec(), batch.step);
          if (batch.step.stored_keys == 0) layer.store(*tables, rows_of(batch, projected));
          if (!only_outputs || batch.step.outputs() > 0)
            layer.apply(*tables, rows_of(batch, projected), out);
        },
        /*reads_step=*/true);
  }

  void gated_delta(const ForwardBatch& batch, GatedDelta& delta, Buffer& projected,
                   Buffer& mixed) override {
    auto& layer = static_cast<AscendGatedDelta&>(delta);
    auto& tables = static_cast<AscendMetadata*>(batch.metadata)->delta;
    if (!tables && batch.rows > 0) tables = layer.make_tables(batch.step);
    write_rows(batch, mixed, layer.spec().output_width(),
               [&](const Tensor& out) { layer.apply(*tables, rows_of(batch, projected), out); });
  }

  void route(const ForwardBatch& batch, Router& router, const Buffer& in,
             Routing& routing) override {
    if (batch.rows == 0) return;
    const Context::Scope scope(context_);
    static_cast<AscendRouter&>(router).route(rows_of(batch, in),
                                             static_cast<AscendRouting&>(routing));
  }

 private:
  // Empty unless the step only decodes. CANN's delta rule copies states as the host decides.
  GraphCache::Key key_of(const Step& step, const void* graph_key) const {
    constexpr int kMaxRecordedRows = 256;
    const int table_width = decode_table_width(context_, step);
    if (graph_key == nullptr || has_stock_delta_ || table_width == 0 ||
        step.outputs() != step.rows() ||
        std::max(step.rows(), step.max_rank_rows) > kMaxRecordedRows)
      return {};
    return {reinterpret_cast<intptr_t>(graph_key), step.rows(), step.max_rank_rows, table_width};
  }

  PackingContext& context_;
  GraphCache graphs_{context_};
  Tensor causal_mask_;
  bool has_stock_delta_ = false;
};

class AscendExpertBackend : public ExpertBackend {
 public:
  AscendExpertBackend(PackingContext& context, Transport* transport)
      : context_(context),
        transport_(context.plan().ranks > 1 ? transport : nullptr),
        fuses_(context.plan().moe ? context.plan().moe->fused : context.has(feature::kMoeKernel)),
        unfused_(context, transport) {}

  Owned<Experts> load(const MoeSpec& spec, const MoeWeights& weights,
                      const Placement& placement) override {
    auto layer = std::make_unique<AscendExperts>(context_.current(), context_.packer(), spec,
                                                 weights, placement, unfused_.rank(), fuses_);
    if (fuses_ && !fused_) fused_.emplace(context_, transport_, layer->row_width(), spec.top_k);
    return layer;
  }

  void dispatch_ffn_combine(const ForwardBatch& batch, const Experts& experts,
                            const MoeInputs& inputs, const ResidualAdd& add) override {
    if (!context_.is_replaying()) {
      const auto& layer = static_cast<const AscendExperts&>(experts);
      const auto& choices = static_cast<const AscendRouting&>(inputs.routing);
      const Tensor x = rows_of(batch, inputs.rows);
      const Tensor residual = rows_of(batch, add.residual);
      const int max_rows = std::max(batch.rows, batch.step.max_rank_rows);
      fused_ ? fused_->run(layer, x, choices, max_rows, add.scale, residual)
             : unfused_.run(layer, x, choices, max_rows, add.scale, residual);
      if (batch.rows > 0 && choices.shared_weights.present()) {
        const Context::Scope scope(context_);
        const Tensor shared =
            inputs.shared_results != nullptr
                ? converted(context_, rows_of(batch, *inputs.shared_results), Type::kF32)
                : layer.apply_shared(x);
        multiply(context_, shared, choices.shared_weights.rows(0, batch.rows));
        accumulate(context_, shared, add.scale, residual);
      }
    }
    if (add.norm != nullptr) apply_norm(batch, *add.norm, add.residual, *add.normed);
  }

  void check_ranks() const override {
    if (fused_) fused_->check_ranks();
  }

  void disconnect() override {
    if (fused_) fused_->disconnect();
  }

  void abandon_exchange() override {
    if (fused_) fused_->forget_ranks();
  }

 private:
  PackingContext& context_;
  Transport* transport_;  // null for one rank
  bool fuses_;
  Exchange unfused_;
  std::optional<FusedExchange> fused_;
};

class AscendCollectives : public Collectives {
 public:
  AscendCollectives(PackingContext& context, Transport& transport)
      : context_(context),
        members_(transport, context.plan().tp_size),
        group_(context.current(), members_) {}

  int rank() const override { return members_.rank(); }

  // HCCL takes equal pieces, so each is padded to the largest.
  void all_gather(const Gather& gather, const Buffer& part, Buffer& whole) override {
    static_cast<AscendBuffer&>(whole).cols = gather.cols;
    if (context_.is_replaying() || gather.rows == 0) return;
    const Context::Scope scope(context_);
    const int64_t room = std::ranges::max(gather.pieces, {}, &Piece::size).size();
    const Tensor out = own(whole).rows(gather.rows);
    const Tensor own_values = own(part).memory.flat().rows(0, gather.pieces[rank()].size());
    Tensor sent = own_values;
    if (sent.size() < room) {
      sent = context_.scratch(out.type, {room});
      context_.clear(sent);
      if (own_values.size() > 0) context_.copy_bytes(own_values, sent);
    }
    const Tensor all = group_.all_gather(sent);
    if (gather.only_to_first && rank() > 0) return;
    for (int64_t first = 0; const Piece& piece : gather.pieces) {
      const Tensor values = all.rows(std::exchange(first, first + room), piece.size());
      if (piece.size() == 0) continue;
      context_.launch(
          aclnn::kCopy,
          out.rows(piece.rows.first, piece.rows.size).cols(piece.cols.first, piece.cols.size),
          values.split(0, piece.rows.size));
    }
  }

  void copy_rows(const Buffer& from, Range rows, Buffer& to) override {
    static_cast<AscendBuffer&>(to).cols = own(from).cols;
    if (context_.is_replaying() || rows.size == 0) return;
    context_.copy_bytes(own(from).rows(rows.end()).rows(rows.first, rows.size),
                        own(to).rows(rows.size));
  }

  void add(const ForwardBatch& batch, const Buffer& branch, const ResidualAdd& add) override {
    write_rows(batch, add.residual, own(branch).cols,
               [&](const Tensor& sum) { accumulate(context_, rows_of(batch, branch), 1, sum); });
    if (add.norm != nullptr) apply_norm(batch, *add.norm, add.residual, *add.normed);
  }

 private:
  PackingContext& context_;
  Subgroup members_;
  Communicator group_;
};

struct AscendSampler : HostSampler {
  explicit AscendSampler(PackingContext& shared) : context(shared), graphs(shared) {}

  void sample(Buffer& logits, std::span<const SamplingMetadata> requests,
              std::span<Token> tokens) override {
    sample_rows(context.current(), graphs, own(logits).rows(std::ssize(requests)), requests,
                tokens);
  }

  PackingContext& context;
  GraphCache graphs;
};

struct AscendCacheStore : CacheStore {
  explicit AscendCacheStore(PackingContext& shared) : context(shared) {}

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    return context.current().zeros(Type::kInt8, {static_cast<int64_t>(bytes)}).owner;
  }

  void copy_bytes(std::byte* to, const std::byte* from, size_t bytes,
                  Direction direction) override {
    using enum acl::CopyKind;
    if (direction == Direction::kOnDevice) {
      const auto view = [&](const std::byte* memory) {
        return Tensor::over(const_cast<std::byte*>(memory), Type::kInt8,
                            {static_cast<int64_t>(bytes)});
      };
      return context.current().copy_bytes(view(from), view(to));
    }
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
          .sampler = std::make_unique<AscendSampler>(*context),
          .experts = std::make_unique<AscendExpertBackend>(*context, transport),
          .collectives = plan.tp_size > 1
                             ? std::make_unique<AscendCollectives>(*context, *transport)
                             : nullptr,
          .measure_rates = [&shared = *context] { return measure_rates(shared.current()); }};
}

}  // namespace sluice::ascend
