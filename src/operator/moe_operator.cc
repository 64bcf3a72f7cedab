#include "operator/moe_operator.h"

#include <algorithm>
#include <new>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "base/text.h"
#include "operator/views.h"

namespace sluice {
namespace {

Plan plan_operator(const MoeOptions& options, int ranks, int sharing_ranks) {
  constexpr int kMaxPassTokens = 1 << 16;
  const bool quantizes = parse_quantize(options.quantize) != Quantize::kNone;
  if (options.max_num_batched_tokens < 1 || options.max_num_batched_tokens > kMaxPassTokens) {
    throw PlanError(concat("max_num_batched_tokens is ", options.max_num_batched_tokens,
                           "; it must be from 1 to ", kMaxPassTokens));
  }
  EngineOptions engine;
  engine.threads = options.threads;
  engine.ep_size = ranks;
  engine.moe = options.moe;
  engine.dispatch_mode = options.dispatch_mode;
  engine.dispatch_dtype = options.dispatch_dtype;
  Device device = cpu::find_device();
  device.sharing_ranks = sharing_ranks;

  Plan plan =
      plan_without_model(device, engine, {.max_batched_tokens = options.max_num_batched_tokens});
  const DType format = quantizes ? DType::kInt8 : DType::kBf16;  // it decides only the wire
  // Each layer brings its own experts and placement.
  plan.moe = plan_moe_operator(device, {format}, ranks, ranks, engine);
  return plan;
}

std::string describe_joining(const MoeOptions& options) {
  return concat("runs sluice " SLUICE_VERSION " with quantize=", options.quantize,
                ", moe=", options.moe, ", dispatch_mode=", options.dispatch_mode,
                ", dispatch_dtype=", options.dispatch_dtype,
                ", max_num_batched_tokens=", options.max_num_batched_tokens);
}

std::string describe_shape(const DescribedLayer& layer) {
  const MoeSpec& spec = layer.spec;
  return concat(spec.experts, " experts of [", spec.width, ", ", layer.hidden_size, "] with top_k ",
                spec.top_k, " and shared width ", spec.shared_width);
}

std::string describe_formats(const FfnWeights& ffn) {
  return concat(dtype_name(ffn.gate.format), '/', dtype_name(ffn.up.format), '/',
                dtype_name(ffn.down.format));
}

}  // namespace

MoeOperator::MoeOperator(std::unique_ptr<Transport> transport, int sharing_ranks,
                         const MoeOptions& options)
    : transport_(std::move(transport)) {
  agree<PlanError>([&] {
    plan_ = plan_operator(options, size(), sharing_ranks);
    quantize_ = parse_quantize(options.quantize);
    backend_ = cpu::make_backend(plan_, transport_.get());
    return Intent{describe_joining(options)};
  });
}

ExpertRange MoeOperator::local_experts(int experts) const {
  if (experts < 1) return {};
  const Placement placement = Placement::contiguous(experts, size());
  const std::vector<int>& own = placement.experts_of_rank[rank()];
  return own.empty() ? ExpertRange{} : ExpertRange{own.front(), own.back() + 1};
}

int MoeOperator::pack(const MoeLayerView& view) {
  const std::lock_guard lock(mutex_);
  DescribedLayer layer;
  std::string shape;
  agree<RequestError>([&] {
    layer = describe_layer(view, local_experts(view.experts), quantize_);
    shape = describe_shape(layer);
    if (!shape_.empty() && shape != shape_) {
      throw RequestError(concat("a group's layers must have one shape; the first has ", shape_,
                                ", and this has ", shape));
    }
    return Intent{concat("packs ", shape, " in ", describe_formats(layer.weights.experts.front()))};
  });
  shape_ = shape;
  spec_ = layer.spec;
  hidden_size_ = layer.hidden_size;

  Owned<Experts> experts;
  agree<RequestError>([&] {
    if (layers_.empty()) {
      routing_ = backend_.ops->make_routing(spec_);
      in_ = backend_.ops->make_buffer(BufferKind::kMatrixInput, hidden_size_);
      sums_ = backend_.ops->make_buffer(BufferKind::kResidual, hidden_size_);
    }
    experts =
        backend_.experts->load(spec_, layer.weights, Placement::contiguous(spec_.experts, size()));
    return Intent{"has packed a layer"};
  });
  layers_.push_back(std::move(experts));
  return static_cast<int>(layers_.size()) - 1;
}

void MoeOperator::dispatch_ffn_combine(int number, const MoeTokens& tokens, std::span<float> out) {
  const std::lock_guard lock(mutex_);
  int64_t count = 0;
  const int64_t largest = agree<RequestError>([&] {
    if (number < 0 || number >= std::ssize(layers_)) {
      throw RequestError(concat("layer ", number, " has not been packed"));
    }
    count = check_tokens(tokens, spec_, hidden_size_);
    if (std::ssize(out) != count * hidden_size_) {
      throw RequestError(
          concat("out holds ", out.size(), " values, not ", count, " x ", hidden_size_));
    }
    return Intent{"calls layer " + std::to_string(number), count};
  });

  or_break_group([&] {
    for_each_round(count, largest, plan_.limits.max_batched_tokens, [&](const Round& round) {
      const int64_t first = std::min<int64_t>(round.first_row, count);
      run_round(*layers_[number], tokens, round,
                out.subspan(first * hidden_size_, int64_t{round.rows} * hidden_size_));
    });
  });
}

void MoeOperator::refuse(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  agree<RequestError>([&] { return Intent{"", 0, reason.empty() ? "no reason given" : reason}; });
}

template <typename Failure>
int64_t MoeOperator::agree(FunctionRef<Intent()> prepare) {
  Intent own;
  try {
    own = prepare();
  } catch (const std::bad_alloc&) {
    own.problem = "out of memory";
  } catch (const std::exception& error) {
    own.problem = error.what();
  }
  std::vector<Intent> intents;
  or_break_group([&] { intents = gather(own); });

  for (int rank = 0; rank < size(); ++rank) {
    const std::string& problem = intents[rank].problem;
    if (problem.empty()) continue;
    throw Failure(size() == 1 ? problem : concat("rank ", rank, ": ", problem));
  }
  for (int rank = 1; rank < size(); ++rank) {
    if (intents[rank].action == intents[0].action) continue;
    throw Failure(
        concat("rank 0 ", intents[0].action, ", but rank ", rank, ' ', intents[rank].action));
  }
  return std::ranges::max_element(intents, {}, &Intent::tokens)->tokens;
}

std::vector<MoeOperator::Intent> MoeOperator::gather(const Intent& own) {
  // Every rank sends before it receives, so a message must fit in the queue.
  constexpr size_t kLongestProblem = 2000;
  message_.clear();
  message_.put(own.action);
  message_.put(own.tokens);
  message_.put(own.problem.substr(0, kLongestProblem));
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) message_.send(*transport_, peer);
  }
  std::vector<Intent> intents(size(), own);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    message_.receive(*transport_, peer);
    message_.take(intents[peer].action);
    message_.take(intents[peer].tokens);
    message_.take(intents[peer].problem);
  }
  return intents;
}

void MoeOperator::or_break_group(FunctionRef<void()> work) {
  if (!fault_.empty()) throw DeviceError(fault_);
  try {
    work();
  } catch (const std::exception& error) {
    fault_ = error.what();
    if (transport_) transport_->fail(fault_);
    throw;
  }
}

void MoeOperator::run_round(const Experts& layer, const MoeTokens& tokens, const Round& round,
                            std::span<float> out) {
  const size_t cols = hidden_size_;
  const size_t active = spec_.active_experts();
  auto& routing = static_cast<cpu::CpuRouting&>(*routing_);
  for (int row = 0; row < round.rows; ++row) {
    const int token = round.first_row + row;
    const std::span ids = std::span(routing.experts).subspan(row * active, active);
    const std::span weights = std::span(routing.weights).subspan(row * active, active);
    // A shared expert comes last, with the id after the routed ones.
    ids.back() = spec_.experts;
    weights.back() = 1;
    read_row(tokens.expert_ids, token, ids.first(spec_.top_k));
    read_row(tokens.weights, token, weights.first(spec_.top_k));
    if (tokens.shared_weights) read_row(*tokens.shared_weights, token, weights.last(1));
    for (size_t k = 0; k < active; ++k) weights[k] = ids[k] < 0 ? 0 : weights[k];
    read_row(tokens.hidden, token, out.subspan(row * cols, cols));
  }
  in_->write(hidden_size_, out);
  std::ranges::fill(out, 0.0F);
  sums_->write(hidden_size_, out);

  Step step;
  step.max_rank_rows = round.max_rank_rows;
  backend_.experts->dispatch_ffn_combine({step, round.rows}, layer, {*in_, routing}, {*sums_});
  sums_->read(0, out);
}

}  // namespace sluice
