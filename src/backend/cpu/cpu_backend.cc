#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "backend/cpu/all_gather.h"
#include "backend/cpu/attention.h"
#include "backend/cpu/experts.h"
#include "backend/cpu/gated_delta.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/linear.h"
#include "backend/cpu/packing.h"
#include "backend/cpu/rates.h"
#include "backend/cpu/router.h"
#include "backend/cpu/row_table.h"
#include "backend/cpu/sampler.h"
#include "backend/cpu/streams.h"
#include "backend/host_sampler.h"

namespace sluice::cpu {
namespace {

struct CpuNorm : Norm {
  std::vector<float> weight;
  std::vector<float> bias;
  float eps = 0;
};

void norm_rows(Context& context, const Norm& norm, const CpuBuffer& in, int rows,
               const int32_t* picks, CpuBuffer& out) {
  const Stopwatch timing = context.time(Op::kRows);
  const auto& layer = static_cast<const CpuNorm&>(norm);
  out.cols = in.cols;
  context.for_each_row(rows, [&](int row, int) {
    const float* x = in.row(picks != nullptr ? picks[row] : row);
    if (layer.bias.empty()) {
      context.kernels.rms_norm(x, layer.weight.data(), in.cols, layer.eps, out.row(row));
    } else {
      context.kernels.layer_norm(x, layer.weight.data(), layer.bias.data(), in.cols, layer.eps,
                                 out.row(row));
    }
    if (out.kind == BufferKind::kExpertInput)
      context.kernels.round_to_bf16(out.row(row), out.cols, out.row(row));
  });
}

void apply_norm(Context& context, const ForwardBatch& batch, const Norm& norm, const CpuBuffer& in,
                CpuBuffer& out) {
  const int rows = batch.rows_of(out.kind);
  norm_rows(context, norm, in, rows, rows < batch.rows ? batch.step.output_rows.data() : nullptr,
            out);
}

// The kernels add a branch as they compute it, so the norm is a pass of its own.
void add_branch(Context& context, const ForwardBatch& batch, const ResidualAdd& add, Op op,
                FunctionRef<void(CpuBuffer&)> add_to) {
  {
    const Stopwatch timing = context.time(op);
    add_to(own(add.residual));
  }
  if (add.norm != nullptr)
    apply_norm(context, batch, *add.norm, own(add.residual), own(*add.normed));
}

class CpuOps : public Ops {
 public:
  explicit CpuOps(Context& context) : context_(context) {}

  Owned<Buffer> make_buffer(BufferKind kind, int max_cols) override {
    const Limits& limits = context_.limits;
    const int rows = has_row_per_output(kind) ? limits.max_outputs : limits.max_batched_tokens;
    auto buffer = std::make_unique<CpuBuffer>();
    buffer->kind = kind;
    buffer->memory = Block(sizeof(float) * rows * max_cols);
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<CpuRouting>(spec, context_.limits.max_batched_tokens);
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<CpuNorm>();
    norm->weight = weight.read_floats();
    if (weight.bias) norm->bias = weight.bias->read_floats();
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    return std::make_unique<CpuLinear>(context_, parts);
  }

  Owned<Linear> load_table(const Weight& weight) override {
    if (!RowTable::can_hold(weight)) return Ops::load_table(weight);
    return std::make_unique<RowTable>(context_, weight);
  }

  Owned<Attention> load_attention(const AttentionSpec& spec, const AttentionWeights& weights,
                                  CacheStore& cache) override {
    return std::make_unique<CpuAttention>(context_, spec, weights, cache);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights,
                                     CacheStore& cache) override {
    return std::make_unique<CpuGatedDelta>(context_, spec, weights, cache);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<CpuRouter>(context_, spec, weights, router_scores_);
  }

  void embed(const ForwardBatch& batch, const Linear& table, Range tokens, float scale,
             Buffer& residual) override {
    const Stopwatch timing = context_.time(Op::kRows);
    const auto* by_rows = dynamic_cast<const RowTable*>(&table);
    own(residual).cols = by_rows != nullptr ? by_rows->cols() : own(table).first_part().cols;
    context_.for_each_row(batch.rows, [&](int row, int) {
      const Token token = batch.step.tokens[row];
      float* out = own(residual).row(row);
      if (!tokens.contains(token)) {
        std::fill_n(out, own(residual).cols, 0);
      } else if (by_rows != nullptr) {
        by_rows->read(token - tokens.first, scale, out);
      } else {
        unpack_row(context_.kernels, own(table).first_part(), token - tokens.first, scale, out);
      }
    });
  }

  void norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
            Buffer& out) override {
    apply_norm(context_, batch, norm, own(residual), own(out));
  }

  void gather_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& from,
                   Buffer& to) override {
    norm_rows(context_, norm, own(from), batch.rows, batch.step.hidden_rows.data(), own(to));
  }

  void linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in, float scale,
              Buffer& out) override {
    partial_linear(batch, linear, CpuLinear::kAll, in, scale, out);
  }

  void partial_linear(const ForwardBatch& batch, const Linear& linear, Range wanted,
                      const Buffer& in, float scale, Buffer& out) override {
    const Stopwatch timing =
        context_.time(has_row_per_output(own(out).kind) ? Op::kHead : Op::kLinear);
    own(out).cols = own(linear).outputs();
    own(linear).apply(own(in).row(0), batch.rows_of(own(in).kind), Epilogue::kStore, scale,
                      own(out).row(0), wanted);
  }

  void add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                  const ResidualAdd& add) override {
    add_branch(context_, batch, add, Op::kLinear, [&](CpuBuffer& residual) {
      own(linear).apply(own(in).row(0), batch.rows, Epilogue::kAdd, add.scale, residual.row(0));
    });
  }

  // The exact form is used once for an image, so it has no kernel.
  void gelu(const ForwardBatch& batch, Gelu form, const Buffer& projected, Buffer& out) override {
    const Stopwatch timing = context_.time(Op::kRows);
    const int cols = own(out).cols = own(projected).cols;
    context_.for_each_row(batch.rows, [&](int row, int) {
      const float* values = own(projected).row(row);
      if (form == Gelu::kTanh) return context_.kernels.gelu_tanh(values, cols, own(out).row(row));
      std::transform(values, values + cols, own(out).row(row),
                     [](float x) { return x * std::erfc(-x / std::numbers::sqrt2_v<float>) / 2; });
    });
  }

  void swiglu(const ForwardBatch& batch, Buffer& projected, Buffer& out) override {
    const Stopwatch timing = context_.time(Op::kRows);
    const int cols = own(out).cols = own(projected).cols / 2;
    context_.for_each_row(batch.rows, [&](int row, int) {
      const float* gate = own(projected).row(row);
      context_.kernels.swiglu(gate, gate + cols, cols, own(out).row(row));
    });
  }

  void attention(const ForwardBatch& batch, Attention& layer, Buffer& projected, bool only_outputs,
                 Buffer& out) override {
    const Stopwatch timing = context_.time(Op::kAttention);
    static_cast<CpuAttention&>(layer).apply(batch.step, only_outputs, own(projected), own(out));
  }

  void gated_delta(const ForwardBatch& batch, GatedDelta& layer, Buffer& projected,
                   Buffer& out) override {
    const Stopwatch timing = context_.time(Op::kGatedDelta);
    static_cast<CpuGatedDelta&>(layer).apply(batch.step, own(projected), own(out));
  }

  int keep_output_rows(const ForwardBatch& batch, Buffer& mixed, Buffer& residual) override {
    const Stopwatch timing = context_.time(Op::kRows);
    for (const CpuBuffer* buffer : {&own(mixed), &own(residual)}) {
      int kept = 0;
      for (const int32_t row : batch.step.output_rows)
        std::memmove(buffer->row(kept++), buffer->row(row), buffer->cols * sizeof(float));
    }
    return batch.step.outputs();
  }

  void route(const ForwardBatch& batch, Router& router, const Buffer& in,
             Routing& routing) override {
    const Stopwatch timing = context_.time(Op::kRoute);
    static_cast<CpuRouter&>(router).route(own(in), batch.rows, static_cast<CpuRouting&>(routing));
  }

 private:
  Context& context_;
  Block router_scores_;
};

struct CpuExpertBackend : ExpertBackend {
  CpuExpertBackend(Context& shared, const Plan& plan, Transport* transport)
      : context(shared), workspace(plan, transport) {}

  Owned<Experts> load(const MoeSpec& spec, const MoeWeights& weights,
                      const Placement& placement) override {
    return std::make_unique<CpuExperts>(context, spec, weights, placement, workspace);
  }

  void dispatch_ffn_combine(const ForwardBatch& batch, const Experts& experts,
                            const MoeInputs& inputs, const ResidualAdd& add) override {
    add_branch(context, batch, add, Op::kExperts, [&](CpuBuffer& residual) {
      static_cast<const CpuExperts&>(experts).dispatch_ffn_combine(batch, inputs, add.scale,
                                                                   residual);
    });
  }

  void abandon_exchange() override {
    for (Exchange& exchange : workspace.exchanges) exchange.reset();
  }

  ExpertCacheStats cache_stats() const override { return workspace.cache_stats; }

  Context& context;
  MoeWorkspace workspace;
};

struct CpuCollectives : Collectives {
  CpuCollectives(Context& shared, Transport& transport, int tp_size)
      : context(shared), gatherer(transport, tp_size) {}

  int rank() const override { return gatherer.rank(); }

  void all_gather(const Gather& gather, const Buffer& part, Buffer& whole) override {
    const Stopwatch timing = context.time(Op::kGather);
    gatherer.run(gather, own(part), own(whole));
  }

  void copy_rows(const Buffer& from, Range rows, Buffer& to) override {
    const Stopwatch timing = context.time(Op::kRows);
    own(to).cols = own(from).cols;
    context.for_each_row(rows.size, [&](int row, int) {
      std::copy_n(own(from).row(rows.first + row), own(to).cols, own(to).row(row));
    });
  }

  void add(const ForwardBatch& batch, const Buffer& branch, const ResidualAdd& add) override {
    add_branch(context, batch, add, Op::kRows, [&](CpuBuffer& residual) {
      context.for_each_row(batch.rows, [&](int row, int) {
        const float* values = own(branch).row(row);
        float* sums = residual.row(row);
        for (int col = 0; col < residual.cols; ++col) sums[col] += values[col];
      });
    });
  }

  Context& context;
  AllGather gatherer;
};

struct CpuSampler : HostSampler {
  explicit CpuSampler(Context& shared) : context(shared) {}

  void reserve(int vocab_size, int max_outputs) override {
    HostSampler::reserve(vocab_size, max_outputs);
    context.reserve_scratch(sampler_scratch_bytes(vocab_size));
  }

  void sample(Buffer& logits, std::span<const SamplingMetadata> requests,
              std::span<Token> tokens) override {
    const Stopwatch timing = context.time(Op::kSample);
    const auto sample_row = [&](int row, int thread, ThreadPool* pool) {
      const std::span<float> values(own(logits).row(row), own(logits).cols);
      tokens[row] =
          cpu::sample(context.kernels, requests[row], values, context.scratch(thread), pool);
    };
    // Sharing a row takes several barriers, so it pays only for far fewer rows than threads.
    const auto rows = static_cast<int>(requests.size());
    if (rows < std::sqrt(context.pool.size())) {
      for (int row = 0; row < rows; ++row) sample_row(row, 0, &context.pool);
    } else {
      context.pool.run(rows, [&](int row, int thread) { sample_row(row, thread, nullptr); });
    }
  }

  Context& context;
};

}  // namespace

Backend make_backend(const Plan& plan, Transport* transport) {
  return make_backend(plan, *isa_named(plan.device.isa).kernels, transport);
}

Backend make_backend(const Plan& plan, const Kernels& kernels, Transport* transport,
                     const NumaNodes& nodes) {
  const auto context = std::make_shared<Context>(kernels, plan.threads, plan.limits, nodes);
  auto experts = std::make_unique<CpuExpertBackend>(*context, plan, transport);
  std::unique_ptr<StreamOps> streams = make_stream_ops(*context);
  ExchangeLog* const log = &experts->workspace.log;
  return {.context = context,
          .cache = std::make_unique<HostCacheStore>(),
          .ops = std::make_unique<CpuOps>(*context),
          .sampler = std::make_unique<CpuSampler>(*context),
          .experts = std::move(experts),
          .collectives = plan.tp_size > 1
                             ? std::make_unique<CpuCollectives>(*context, *transport, plan.tp_size)
                             : nullptr,
          .streams = std::move(streams),
          .measure_rates = [&shared = *context] { return measure_rates(shared); },
          .op_seconds = &context->op_seconds,
          .exchange_log = log,
          .pool = &context->pool};
}

}  // namespace sluice::cpu
