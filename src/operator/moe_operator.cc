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
      routing_ = backend_->make_routing(spec_);
      in_ = backend_->make_buffer(BufferKind::kMatrixInput, hidden_size_);
      sums_ = backend_->make_buffer(BufferKind::kResidual, hidden_size_);
    }
    experts =
        backend_->load_experts(spec_, layer.weights, Placement::contiguous(spec_.experts, size()));
    return Intent{"has packed a layer"};
  });
  layers_.push_back(std::move(experts));
  return static_cast<int>(layers_.size()) - 1;
}

void MoeOperator::dispatch_ffn_combine(int number, const MoeTokens& tokens, std::span<float> out) {
  const std::lock_guard lock(mutex_);
  int64_t count = 0;
  const int64_t most = agree<RequestError>([&] {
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

  const int64_t limit = plan_.limits.max_batched_tokens;
  or_break_group([&] {
    for (int64_t done = 0; done < most; done += limit) {
      const int64_t first = std::min(done, count);
      const int64_t rows = std::min(count - first, limit);
      run_pass(*layers_[number], tokens, first, static_cast<int>(rows),
               static_cast<int>(std::min(most - done, limit)),
               out.subspan(first * hidden_size_, rows * hidden_size_));
    }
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

void MoeOperator::run_pass(const Experts& layer, const MoeTokens& tokens, int64_t first, int rows,
                           int most_rows, std::span<float> out) {
  const size_t cols = hidden_size_;
  const size_t top_k = spec_.top_k;
  const size_t slots = spec_.slots();
  // The shared expert has the last slot, and the id after the routed ones.
  ids_.assign(rows * slots, spec_.experts);
  weights_.assign(rows * slots, 1);
  for (int row = 0; row < rows; ++row) {
    const std::span weights = std::span(weights_).subspan(row * slots, slots);
    read_row(tokens.expert_ids, first + row, std::span(ids_).subspan(row * slots, top_k));
    read_row(tokens.weights, first + row, weights.first(top_k));
    if (tokens.shared_weights) read_row(*tokens.shared_weights, first + row, weights.last(1));
    read_row(tokens.hidden, first + row, out.subspan(row * cols, cols));
  }
  backend_->write_routing(*routing_, ids_, weights_);
  backend_->write(*in_, hidden_size_, out);
  std::ranges::fill(out, 0.0F);
  backend_->write(*sums_, hidden_size_, out);

  step_.tokens.resize(rows);
  step_.most_rows = most_rows;
  backend_->run(step_, nullptr,
                [&] { backend_->dispatch_ffn_combine(layer, *in_, *routing_, 1, *sums_); });
  backend_->read(*sums_, 0, out);
}

}  // namespace sluice
