#include "backend/ascend/trials.h"

#include <cmath>
#include <numeric>

#include "backend/ascend/ascend_backend.h"
#include "backend/ascend/verdict.h"
#include "backend/reference/reference_backend.h"
#include "checkpoint/random_tensors.h"

namespace sluice::ascend {
namespace {

constexpr Limits kTrialLimits = {.max_model_len = 192,
                                 .max_sequences = 1,
                                 .max_batched_tokens = 128,
                                 .max_outputs = 1,
                                 .kv_pages = 3,
                                 .state_slots = 8};
// On the relative L2 error. Rounding stays under a third of it, and a wrong result is far above.
constexpr double kTrialLimit = 0.05;

using Values = std::vector<float>;

Weight trial_weight(const std::string& name, int rows, int cols, float mean = 0) {
  return random_weight(name, Role::kVector, rows, cols, DType::kBf16, 1, mean);
}

Backend backend_for(const Device& device, Transport* transport = nullptr) {
  EngineOptions options;
  options.threads = 1;
  Plan plan = plan_without_model(device, options, kTrialLimits);
  if (transport != nullptr) plan.ranks = transport->size();
  return make_backend(plan, transport);
}

void require_close(const Values& actual, const Values& expected) {
  double distance = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    distance = std::hypot(distance, actual[i] - expected[i]);
    size = std::hypot(size, expected[i]);
  }
  const bool is_close = distance <= kTrialLimit * size;  // false for NaN
  if (!is_close) throw DeviceError("its results are wrong");
}

void compare_on(const Device& device, FunctionRef<Values(const Backend&)> compute) {
  require_close(compute(backend_for(device)), compute(reference::make_backend(kTrialLimits)));
}

Step step_of(int first_position, int rows) {
  Step step;
  if (rows == 0) return step;
  step.add_sequence(std::vector<Token>(rows), first_position, std::vector{1, 0, 2}, 0,
                    std::vector<StateWrite>{{first_position + rows - 1, 0}});
  step.output_rows = {rows - 1};
  return step;
}

void append(const Buffer& buffer, size_t count, Values& values) {
  values.resize(values.size() + count);
  buffer.read(0, std::span(values).last(count));
}

using Mix = FunctionRef<void(const ForwardBatch&, Buffer& in, Buffer& out)>;

Values run_steps(const Backend& backend, std::initializer_list<int> step_rows, int in_cols,
                 int out_cols, Mix mix) {
  const auto in = backend.ops->make_buffer(BufferKind::kProjection, in_cols);
  const auto out = backend.ops->make_buffer(BufferKind::kMatrixInput, out_cols);
  Values results;
  int position = 0;
  for (const int rows : step_rows) {
    in->write(in_cols, trial_weight(concat(position), rows, in_cols).read_floats());
    backend.ops->run(step_of(position, rows), &results,
                     [&](const ForwardBatch& batch) { mix(batch, *in, *out); });
    append(*out, size_t{1} * rows * out_cols, results);
    position += rows;
  }
  return results;
}

class TrialExperts {
 public:
  TrialExperts(const Backend& backend, DType format, int experts, int ranks)
      : backend_(backend), spec_{.experts = experts, .top_k = 2, .width = 32} {
    MoeWeights weights;
    weights.router = trial_weight("router", experts, kHidden);
    for (int expert = 0; expert < experts; ++expert) {
      const auto matrix = [&](const char* name, int rows, int cols) {
        return random_weight(concat(name, expert), Role::kExperts, rows, cols, format, 0.1F);
      };
      weights.experts.push_back({matrix("gate", spec_.width, kHidden),
                                 matrix("up", spec_.width, kHidden),
                                 matrix("down", kHidden, spec_.width)});
    }
    experts_ = backend.experts->load(spec_, weights, Placement::contiguous(experts, ranks));
    router_ = backend.ops->load_router(spec_, weights);
  }

  Values run(int rank, int rows) const {
    const auto routing = backend_.ops->make_routing(spec_);
    const auto in = backend_.ops->make_buffer(BufferKind::kMatrixInput, kHidden);
    const auto residual = backend_.ops->make_buffer(BufferKind::kResidual, kHidden);
    in->write(kHidden, trial_weight(concat(rank), kRows, kHidden).read_floats());
    residual->write(kHidden, Values(size_t{kRows} * kHidden));
    Step step = step_of(0, rows);
    step.max_rank_rows = kRows;
    // Three launches use both parities, and the counters after they were cleared.
    backend_.ops->run(step, nullptr, [&](const ForwardBatch& batch) {
      backend_.ops->route(batch, *router_, *in, *routing);
      for (int launch = 0; launch < 3; ++launch)
        backend_.experts->dispatch_ffn_combine(batch, *experts_, {*in, *routing}, {*residual});
    });
    backend_.experts->check_ranks();
    Values results;
    append(*residual, size_t{1} * rows * kHidden, results);
    return results;
  }

  static constexpr int kRows = 9;

 private:
  static constexpr int kHidden = 160;

  const Backend& backend_;
  MoeSpec spec_;
  Owned<Experts> experts_;
  Owned<Router> router_;
};

}  // namespace

void try_gated_delta(const Device& device, int prompt_rows) {
  const DeltaSpec spec = {1, 1, 128, 128, 4, 1e-6F};
  DeltaWeights weights;
  weights.conv = trial_weight("conv", spec.conv_channels(), spec.conv_width);
  weights.a_log = random_weight("a_log", Role::kVector, 1, 1, DType::kF32, 0, 1);
  weights.dt_bias = random_weight("dt_bias", Role::kVector, 1, 1, DType::kF32, 0, -1);
  weights.norm = trial_weight("norm", 1, spec.value_dim, 1);
  compare_on(device, [&](const Backend& backend) {
    const auto layer = backend.ops->load_gated_delta(spec, weights, *backend.cache);
    return run_steps(backend, {prompt_rows, 1}, spec.projected_width(), spec.output_width(),
                     [&](const ForwardBatch& batch, Buffer& in, Buffer& out) {
                       backend.ops->gated_delta(batch, *layer, in, out);
                     });
  });
}

void try_attention(const Device& device, int head_dim) {
  AttentionSpec spec;
  spec.heads = 2;
  spec.kv_heads = 1;
  spec.head_dim = head_dim;
  spec.score_scale = 1 / std::sqrt(static_cast<float>(head_dim));
  spec.rope_frequencies = {0.5F};
  compare_on(device, [&](const Backend& backend) {
    const auto layer = backend.ops->load_attention(spec, {}, *backend.cache);
    const auto attend = [&](const ForwardBatch& batch, Buffer& in, Buffer& out) {
      backend.ops->attention(batch, *layer, in, false, out);
    };
    const int cols = spec.projected_width();
    return device.profile.records_graphs
               ? run_steps(backend, {2, 1, 1, 1, 1}, cols, spec.output_width(), attend)
               : run_steps(backend, {70, 70, 1}, cols, spec.output_width(), attend);
  });
}

void try_experts(const Device& device, Transport* transport) {
  const int ranks = transport != nullptr ? transport->size() : 1;
  const int rank = transport != nullptr ? transport->rank() : 0;
  const int rows = rank > 0 && rank == ranks - 1 ? 0 : TrialExperts::kRows;
  for (const DType format : {DType::kBf16, DType::kInt8}) {
    const Backend reference = reference::make_backend(kTrialLimits);
    const Values expected = TrialExperts(reference, format, 3 * ranks, 1).run(rank, rows);
    const Backend backend = backend_for(device, transport);
    const TrialExperts experts(backend, format, 3 * ranks, ranks);
    const auto compare = [&] { require_close(experts.run(rank, rows), expected); };
    try {
      transport != nullptr ? require_on_all_ranks(*transport, compare) : compare();
    } catch (const DeviceError&) {
      backend.experts->disconnect();
      throw;
    }
    backend.experts->disconnect();
  }
}

}  // namespace sluice::ascend
