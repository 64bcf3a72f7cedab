#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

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
#include "base/host.h"

namespace sluice::cpu {
namespace {

struct CpuNorm : Norm {
  std::vector<float> weight;
  float eps = 0;
};

CpuBuffer& own(Buffer& buffer) { return static_cast<CpuBuffer&>(buffer); }
const CpuBuffer& own(const Buffer& buffer) { return static_cast<const CpuBuffer&>(buffer); }
const CpuLinear& own(const Linear& linear) { return static_cast<const CpuLinear&>(linear); }

int64_t mixer_workspace_bytes(const Kernels& kernels, const ModelSpec& spec, int max_model_len,
                              int max_rows, int threads) {
  size_t bytes = CpuAttention::staged_bytes(kernels, spec.attention, max_model_len);
  if (spec.count(Mixer::kGatedDelta) > 0)
    bytes = std::max(bytes, CpuGatedDelta::staged_bytes(kernels, spec.delta, max_rows, threads));
  return static_cast<int64_t>(bytes);
}

class CpuBackend : public Backend {
 public:
  CpuBackend(const Plan& plan, const Kernels& kernels, Transport* transport, const NumaNodes& nodes)
      : context_(kernels, plan.threads, plan.limits, nodes),
        moe_workspace_(plan.moe.value_or(MoePlan()), transport) {
    output_step_.reserve(plan.limits.max_outputs, 0);
  }

  Owned<Buffer> make_buffer(BufferKind kind, int max_cols) override {
    const Limits& limits = context_.limits;
    const int rows = has_row_per_output(kind) ? limits.max_outputs : limits.max_batched_tokens;
    auto buffer = std::make_unique<CpuBuffer>();
    buffer->kind = kind;
    buffer->memory = Block(sizeof(float) * rows * max_cols);
    if (kind == BufferKind::kLogits) context_.reserve_scratch(sampler_scratch_bytes(max_cols));
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<CpuRouting>(spec, context_.limits.max_batched_tokens);
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<CpuNorm>();
    norm->weight = weight.read_floats();
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    return std::make_unique<CpuLinear>(context_, parts);
  }

  Owned<Linear> load_table(const Weight& weight) override {
    if (!RowTable::can_hold(weight)) return Backend::load_table(weight);
    return std::make_unique<RowTable>(context_, weight);
  }

  Owned<Attention> load_attention(const AttentionSpec& spec,
                                  const AttentionWeights& weights) override {
    return std::make_unique<CpuAttention>(context_, spec, weights);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights) override {
    return std::make_unique<CpuGatedDelta>(context_, spec, weights);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<CpuRouter>(context_, spec, weights, router_scores_);
  }

  Owned<Experts> load_experts(const MoeSpec& spec, const MoeWeights& weights,
                              const Placement& placement) override {
    return std::make_unique<CpuExperts>(context_, spec, weights, placement, moe_workspace_);
  }

  void run(const Step& step, const void* /*program*/, FunctionRef<void()> forward) override {
    step_ = &step;
    narrows_ = false;
    forward();
  }

  void embed(const Linear& table, float scale, Buffer& residual) override {
    const Stopwatch timing = time(Op::kRows);
    const auto* by_rows = dynamic_cast<const RowTable*>(&table);
    own(residual).cols = by_rows != nullptr ? by_rows->cols() : own(table).first_part().cols;
    context_.for_each_row(step_->rows(), [&](int row, int) {
      const Token token = step_->tokens[row];
      float* out = own(residual).row(row);
      if (by_rows != nullptr) return by_rows->read(token, scale, out);
      unpack_row(context_.kernels, own(table).first_part(), token, scale, out);
    });
  }

  void norm(const Norm& norm, const Buffer& residual, Buffer& out) override {
    const bool gathers = has_row_per_output(own(out).kind);
    norm_rows(norm, own(residual), gathers ? step_->output_rows.data() : nullptr, own(out));
  }

  void carry(const Norm& norm, const Buffer& from, Buffer& to) override {
    norm_rows(norm, own(from), step_->carried_rows.data(), own(to));
  }

  void linear(const Linear& linear, const Buffer& in, float scale, Buffer& out) override {
    const Stopwatch timing = time(has_row_per_output(own(out).kind) ? Op::kHead : Op::kLinear);
    own(out).cols = own(linear).outputs();
    own(linear).apply(own(in), rows_of(in), Epilogue::kStore, scale, own(out).row(0));
  }

  void add_linear(const Linear& linear, const Buffer& in, float scale, Buffer& residual) override {
    const Stopwatch timing = time(Op::kLinear);
    if (std::exchange(narrows_, false)) keep_output_rows({&own(in), &own(residual)});
    own(linear).apply(own(in), rows_of(in), Epilogue::kAdd, scale, own(residual).row(0));
  }

  void swiglu(Buffer& projected, Buffer& out) override {
    const Stopwatch timing = time(Op::kRows);
    const int cols = own(out).cols = own(projected).cols / 2;
    context_.for_each_row(step_->rows(), [&](int row, int) {
      const float* gate = own(projected).row(row);
      context_.kernels.swiglu(gate, gate + cols, cols, own(out).row(row));
    });
  }

  void attention(Attention& layer, Buffer& projected, Buffer& out) override {
    const Stopwatch timing = time(Op::kAttention);
    static_cast<CpuAttention&>(layer).apply(*step_, narrows_, own(projected), own(out));
  }

  void gated_delta(GatedDelta& layer, Buffer& projected, Buffer& out) override {
    const Stopwatch timing = time(Op::kGatedDelta);
    static_cast<CpuGatedDelta&>(layer).apply(*step_, own(projected), own(out));
  }

  void narrow_to_outputs() override { narrows_ = step_->outputs() < step_->rows(); }

  void route(Router& router, const Buffer& in, Routing& routing) override {
    const Stopwatch timing = time(Op::kRoute);
    static_cast<CpuRouter&>(router).route(own(in), step_->rows(),
                                          static_cast<CpuRouting&>(routing));
  }

  void dispatch_ffn_combine(const Experts& experts, const Buffer& in, const Routing& routing,
                            float scale, Buffer& residual) override {
    const Stopwatch timing = time(Op::kExperts);
    static_cast<const CpuExperts&>(experts).dispatch_ffn_combine(
        own(in), *step_, static_cast<const CpuRouting&>(routing), scale, own(residual));
  }

  void copy_page(Attention& layer, const PageCopy& copy) override {
    static_cast<CpuAttention&>(layer).copy_page(copy);
  }

  void sample(Buffer& logits, std::span<const SampleRequest> requests,
              std::span<Token> tokens) override {
    const Stopwatch timing = time(Op::kSample);
    context_.pool.run(static_cast<int>(requests.size()), [&](int row, int thread) {
      const std::span<float> values(own(logits).row(row), own(logits).cols);
      tokens[row] = cpu::sample(context_.kernels, requests[row], values, context_.scratch(thread));
    });
  }

  void read(const Buffer& buffer, int first_row, std::span<float> values) override {
    std::copy_n(own(buffer).row(first_row), values.size(), values.data());
  }

  void write(Buffer& buffer, int cols, std::span<const float> values) override {
    own(buffer).cols = cols;
    std::ranges::copy(values, own(buffer).row(0));
  }

  void write_routing(Routing& routing, std::span<const int32_t> experts,
                     std::span<const float> weights) override {
    auto& written = static_cast<CpuRouting&>(routing);
    for (size_t pair = 0; pair < experts.size(); ++pair) {
      written.experts[pair] = experts[pair];
      written.weights[pair] = experts[pair] < 0 ? 0 : weights[pair];
    }
  }

  ExchangeLog* exchange_log() override { return &moe_workspace_.log; }

  std::vector<int64_t> expert_load(const Router& router) override {
    return static_cast<const CpuRouter&>(router).load();
  }

  const ByOp<double>* op_seconds() const override { return &seconds_; }

  DeviceRates measure_rates() override { return cpu::measure_rates(context_); }

 private:
  Stopwatch time(Op op) { return Stopwatch(seconds_.of(op)); }

  int rows_of(const Buffer& buffer) const {
    return has_row_per_output(own(buffer).kind) ? step_->outputs() : step_->rows();
  }

  // Once no op needs the sequences, the output rows move to the front and become the whole step.
  void keep_output_rows(std::initializer_list<const CpuBuffer*> buffers) {
    output_step_.clear();
    output_step_.most_rows = step_->most_rows;
    for (const int32_t row : step_->output_rows) {
      const int kept = output_step_.rows();
      for (const CpuBuffer* buffer : buffers)
        std::memmove(buffer->row(kept), buffer->row(row), buffer->cols * sizeof(float));
      output_step_.output_rows.push_back(kept);
      output_step_.tokens.push_back(step_->tokens[row]);
    }
    step_ = &output_step_;
  }

  void norm_rows(const Norm& norm, const CpuBuffer& in, const int32_t* picks, CpuBuffer& out) {
    const Stopwatch timing = time(Op::kRows);
    const auto& layer = static_cast<const CpuNorm&>(norm);
    out.cols = in.cols;
    context_.for_each_row(rows_of(out), [&](int row, int) {
      context_.kernels.rms_norm(in.row(picks != nullptr ? picks[row] : row), layer.weight.data(),
                                in.cols, layer.eps, out.row(row));
    });
  }

  Context context_;
  Block router_scores_;
  MoeWorkspace moe_workspace_;
  const Step* step_ = nullptr;
  bool narrows_ = false;
  Step output_step_;
  ByOp<double> seconds_ = {};
};

}  // namespace

Device find_device() {
  const char* forced = std::getenv("SLUICE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  const bool is_forced = forced != nullptr && *forced != '\0';
  const std::vector<Isa> isas = known_isas();
  const Isa isa = is_forced ? isa_named(forced) : *std::ranges::find_if(isas, &Isa::supported);
  Capabilities capabilities = cpu_capabilities();
  capabilities.value_dim_granule = capabilities.weight_row_granule = isa.kernels->panel_width;
  capabilities.delta_state_floats = isa.kernels->delta_state_floats;
  capabilities.mixer_workspace_bytes =
      std::bind_front(mixer_workspace_bytes, std::cref(*isa.kernels));
  return {.capabilities = capabilities,
          .isa = std::string(isa.name),
          .reason = is_forced ? "SLUICE_CPU_ISA asks for it" : "the best set that this CPU can run",
          .host_cpus = usable_cpus(),
          .available_bytes = available_memory(),
          .total_bytes = total_memory()};
}

std::unique_ptr<Backend> make_backend(const Plan& plan, Transport* transport) {
  return make_backend(plan, *isa_named(plan.device.isa).kernels, transport);
}

std::unique_ptr<Backend> make_backend(const Plan& plan, const Kernels& kernels,
                                      Transport* transport, const NumaNodes& nodes) {
  return std::make_unique<CpuBackend>(plan, kernels, transport, nodes);
}

}  // namespace sluice::cpu
