#include "backend/reference/reference_backend.h"

#include <algorithm>

#include "backend/cpu/memory.h"
#include "backend/host_sampler.h"
#include "backend/reference/buffers.h"
#include "backend/reference/mixers.h"
#include "backend/reference/moe.h"
#include "backend/reference/sampler.h"
#include "backend/reference/streams.h"

namespace sluice::reference {
namespace {

struct ReferenceNorm : Norm {
  Row weight;
  Row bias;
  float eps = 0;
};

struct ReferenceRouting : Routing {
  std::vector<std::vector<Choice>> choices;
};

void apply_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual, Buffer& out) {
  const auto& layer = static_cast<const ReferenceNorm&>(norm);
  const bool gathers = has_row_per_output(static_cast<RowBuffer&>(out).kind);
  fill(batch, out, [&](int row) {
    const Row& x = rows(residual)[gathers ? batch.step.output_rows[row] : row];
    return layer.bias.empty() ? rms_norm(x, layer.weight, layer.eps)
                              : layer_norm(x, layer.weight, layer.bias, layer.eps);
  });
}

void add_branch(const ForwardBatch& batch, const ResidualAdd& add,
                FunctionRef<Row(int row)> make_row) {
  for (int row = 0; row < batch.rows; ++row) {
    Row& residual = rows(add.residual)[row];
    std::ranges::transform(residual, scaled(make_row(row), add.scale), residual.begin(),
                           std::plus());
  }
  if (add.norm != nullptr) apply_norm(batch, *add.norm, add.residual, *add.normed);
}

class ReferenceOps : public Ops {
 public:
  explicit ReferenceOps(const Limits& limits) : limits_(limits) {}

  Owned<Buffer> make_buffer(BufferKind kind, int /*max_cols*/) override {
    auto buffer = std::make_unique<RowBuffer>();
    buffer->kind = kind;
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& /*spec*/) override {
    return std::make_unique<ReferenceRouting>();
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<ReferenceNorm>();
    norm->weight = weight.read_floats();
    if (weight.bias) norm->bias = weight.bias->read_floats();
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    auto linear = std::make_unique<ReferenceLinear>();
    for (const Weight& part : parts) linear->parts.emplace_back(part);
    return linear;
  }

  Owned<Attention> load_attention(const AttentionSpec& spec, const AttentionWeights& weights,
                                  CacheStore& cache) override {
    return std::make_unique<ReferenceAttention>(spec, weights, cache, limits_.kv_pages);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights,
                                     CacheStore& cache) override {
    return std::make_unique<ReferenceGatedDelta>(spec, weights, cache, limits_.state_slots);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<ReferenceRouter>(spec, weights);
  }

  void embed(const ForwardBatch& batch, const Linear& table, Range tokens, float scale,
             Buffer& residual) override {
    const Matrix& matrix = static_cast<const ReferenceLinear&>(table).parts.front();
    fill(batch, residual, [&](int row) {
      const Token token = batch.step.tokens[row];
      return tokens.contains(token) ? scaled(matrix.row(token - tokens.first), scale)
                                    : Row(matrix.row(0).size());
    });
  }

  void norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
            Buffer& out) override {
    apply_norm(batch, norm, residual, out);
  }

  void gather_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& from,
                   Buffer& to) override {
    const auto& layer = static_cast<const ReferenceNorm&>(norm);
    fill(batch, to, [&](int row) {
      return rms_norm(rows(from)[batch.step.hidden_rows[row]], layer.weight, layer.eps);
    });
  }

  void linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in, float scale,
              Buffer& out) override {
    fill(batch, out, [&](int row) { return project(linear, rows(in)[row], scale); });
  }

  void add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                  const ResidualAdd& add) override {
    add_branch(batch, add, [&](int row) { return project(linear, rows(in)[row], 1); });
  }

  void gelu(const ForwardBatch& batch, Gelu form, const Buffer& projected, Buffer& out) override {
    fill(batch, out,
         [&](int row) { return reference::gelu(rows(projected)[row], form == Gelu::kTanh); });
  }

  void swiglu(const ForwardBatch& batch, Buffer& projected, Buffer& out) override {
    fill(batch, out, [&](int row) {
      const Values both = rows(projected)[row];
      return reference::swiglu(both.first(both.size() / 2), both.last(both.size() / 2));
    });
  }

  void attention(const ForwardBatch& batch, Attention& layer, Buffer& projected,
                 bool /*only_outputs*/, Buffer& out) override {
    rows(out).resize(batch.rows);
    for (const StepSequence& sequence : batch.step.sequences) {
      for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
        rows(out)[row] = static_cast<ReferenceAttention&>(layer).next_token(
            batch.step, batch.step.pages_of(sequence), row, rows(projected)[row]);
      }
    }
  }

  void gated_delta(const ForwardBatch& batch, GatedDelta& layer, Buffer& projected,
                   Buffer& out) override {
    rows(out).resize(batch.rows);
    for (const StepSequence& sequence : batch.step.sequences) {
      static_cast<ReferenceGatedDelta&>(layer).run(batch.step, sequence, rows(projected),
                                                   rows(out));
    }
  }

  void route(const ForwardBatch& batch, Router& router, const Buffer& in,
             Routing& routing) override {
    auto& choices = static_cast<ReferenceRouting&>(routing).choices;
    choices.resize(batch.rows);
    for (int row = 0; row < batch.rows; ++row)
      choices[row] = static_cast<ReferenceRouter&>(router).route(rows(in)[row]);
  }

 private:
  Limits limits_;
};

struct ReferenceExpertBackend : ExpertBackend {
  Owned<Experts> load(const MoeSpec& /*spec*/, const MoeWeights& weights,
                      const Placement& /*placement*/) override {
    return std::make_unique<ReferenceExperts>(weights);
  }

  void dispatch_ffn_combine(const ForwardBatch& batch, const Experts& experts,
                            const MoeInputs& inputs, const ResidualAdd& add) override {
    const auto& choices = static_cast<const ReferenceRouting&>(inputs.routing).choices;
    add_branch(batch, add, [&](int row) {
      return static_cast<const ReferenceExperts&>(experts).weighted_sum(rows(inputs.rows)[row],
                                                                        choices[row]);
    });
  }
};

struct ReferenceSampler : HostSampler {
  void sample(Buffer& logits, std::span<const SamplingMetadata> requests,
              std::span<Token> tokens) override {
    for (size_t row = 0; row < requests.size(); ++row)
      tokens[row] = reference::sample(requests[row], rows(logits)[row]);
  }
};

}  // namespace

Backend make_backend(const Limits& limits) {
  return {.context = nullptr,
          .cache = std::make_unique<cpu::HostCacheStore>(),
          .ops = std::make_unique<ReferenceOps>(limits),
          .sampler = std::make_unique<ReferenceSampler>(),
          .experts = std::make_unique<ReferenceExpertBackend>(),
          .streams = make_stream_ops(limits)};
}

}  // namespace sluice::reference
