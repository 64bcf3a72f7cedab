#include <algorithm>
#include <future>
#include <numeric>
#include <random>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/exchange.h"
#include "backend/cuda/steps.h"
#include "base/text.h"
#include "checkpoint/random_tensors.h"
#include "checks/moe_layers.h"
#include "sluice/error.h"

namespace sluice::checks {
namespace {

using namespace std::chrono_literals;

struct Tokens {
  int rows = 0;
  std::vector<float> values;
  std::vector<int> experts;
  std::vector<float> weights;
};

// They choose among the first `choices` experts, and leave some active_experts empty.
Tokens random_tokens(const MoeShape& shape, int rows, int choices, std::mt19937& random) {
  Tokens tokens;
  tokens.rows = rows;
  tokens.values =
      random_weight(concat("x", random()), Role::kVector, rows, shape.hidden, DType::kBf16, 1)
          .read_floats();
  std::vector<int> order(choices);
  std::iota(order.begin(), order.end(), 0);
  for (int row = 0; row < rows; ++row) {
    std::ranges::shuffle(order, random);
    for (int k = 0; k < shape.spec.active_experts(); ++k) {
      const int expert = k < shape.spec.top_k ? order[k] : shape.spec.experts;
      tokens.experts.push_back(random() % 11 == 0 ? -1 : expert);
      tokens.weights.push_back(std::generate_canonical<float, 24>(random));
    }
  }
  return tokens;
}

class Rank {
 public:
  Rank(const MoeShape& shape, const MoeWeights& weights, const Placement& placement, int rank,
       std::chrono::milliseconds timeout)
      : shape_(shape),
        plan_(
            plan_without_model(cuda::find_device(), {}, {.max_batched_tokens = shape.batches[0]})),
        experts_(context_, packer_, shape.spec, weights, placement, rank),
        exchange_(context_, rank, placement.ranks(), shape.spec, shape.hidden, timeout) {}

  cuda::WindowExchange& exchange() { return exchange_; }

  // Taking and freeing memory waits for the whole device, so it cannot happen among the ranks'
  // work.
  void take(const Tokens& tokens) {
    rows_ = tokens.rows;
    in_.write(shape_.hidden, tokens.values);
    residual_.write(shape_.hidden, std::vector<float>(tokens.values.size()));
    chosen_ = context_.copy_of(tokens.experts);
    weights_ = context_.copy_of(tokens.weights);
    graphs_.emplace(context_);
  }

  // Runs the layer twice from one graph: alone, or with other ranks that have up to `max_rows`.
  std::vector<float> run(std::optional<int> max_rows) {
    const cuda::Choices choices = {chosen_.data<int>(), weights_.data<float>(),
                                   shape_.spec.active_experts()};
    for (int replay = 0; replay < 2; ++replay) {
      graphs_->run(this, {}, [&] {
        const cuda::Branch branch =
            max_rows ? exchange_.dispatch_ffn(experts_, in_.encoded(), rows_, *max_rows, choices, 1)
                     : experts_.dispatch_ffn(in_.encoded(), rows_, choices, 1);
        cuda::add_branch(context_.gpu(), rows_, branch, residual_.floats());
      });
    }
    context_.synchronize();
    exchange_.check_ranks();
    std::vector<float> results(static_cast<size_t>(rows_) * shape_.hidden);
    residual_.read(0, results);
    return results;
  }

 private:
  const MoeShape& shape_;
  Plan plan_;
  cuda::Context context_{plan_};
  cuda::Packer packer_{context_, plan_.threads};
  cuda::CudaExperts experts_;
  cuda::WindowExchange exchange_;
  cuda::CudaBuffer in_{context_, BufferKind::kMatrixInput, shape_.hidden};
  cuda::CudaBuffer residual_{context_, BufferKind::kResidual, shape_.hidden};
  cuda::DeviceMemory chosen_;
  cuda::DeviceMemory weights_;
  std::optional<cuda::GraphCache> graphs_;
  int rows_ = 0;
};

using Ranks = std::vector<std::unique_ptr<Rank>>;

// The first `top_k` experts live on rank 1. With four ranks, the last has no routed expert.
Ranks connected_ranks(const MoeShape& shape, const MoeWeights& weights, int count,
                      std::chrono::milliseconds timeout) {
  Placement placement = {std::vector<std::vector<int>>(count)};
  for (int expert = 0; expert < shape.spec.experts; ++expert)
    placement.experts_of_rank[expert < shape.spec.top_k ? 1 : expert * 5 % std::min(count, 3)]
        .push_back(expert);
  Ranks ranks;
  std::vector<char*> windows;
  for (int rank = 0; rank < count; ++rank) {
    ranks.push_back(std::make_unique<Rank>(shape, weights, placement, rank, timeout));
    windows.push_back(ranks.back()->exchange().window());
  }
  for (const auto& rank : ranks) rank->exchange().connect(windows);
  return ranks;
}

bool matches_one_rank(const Ranks& ranks, Rank& alone, const std::vector<Tokens>& tokens) {
  const int max_rows = std::ranges::max(tokens, {}, &Tokens::rows).rows;
  std::vector<std::vector<float>> expected;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    alone.take(tokens[rank]);
    expected.push_back(tokens[rank].rows > 0 ? alone.run(std::nullopt) : std::vector<float>());
    ranks[rank]->take(tokens[rank]);
  }
  std::vector<std::future<std::vector<float>>> running;
  for (const auto& rank : ranks)
    running.push_back(std::async(std::launch::async, [&] { return rank->run(max_rows); }));
  std::vector<std::vector<float>> results(running.size());
  std::ranges::transform(running, results.begin(), [](auto& future) { return future.get(); });
  return results == expected && std::ranges::any_of(results[0], [](float x) { return x != 0; });
}

std::string error_without_rank_one(const MoeShape& shape, const MoeWeights& weights,
                                   const Tokens& tokens) {
  const Ranks ranks = connected_ranks(shape, weights, 2, 50ms);
  ranks[0]->take(tokens);
  try {
    ranks[0]->run(tokens.rows);
  } catch (const DeviceError& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace

void check_ranks(Size size, DType format, const Report& report) {
  MoeShape shape = shape_of(size);
  if (size == Size::kTiny) shape.batches = {96};
  const MoeWeights weights = random_layer(shape, format);
  const int many = shape.batches[0] * 3 / 4;  // several rounds' worth
  Rank alone(shape, weights, Placement::contiguous(shape.spec.experts, 1), 0, 0ms);
  std::mt19937 random(7);

  for (const int count : {2, 4}) {
    const Ranks ranks = connected_ranks(shape, weights, count, 60s);
    const auto check = [&](const char* name, std::vector<int> rows, int choices) {
      std::vector<Tokens> tokens(count);
      for (int rank = 0; rank < count; ++rank)
        tokens[rank] = random_tokens(shape, rows[rank], choices, random);
      const bool same = matches_one_rank(ranks, alone, tokens);
      report({concat(dtype_name(format), ", ", count, " ranks, ", name), same,
              same ? "the bits of one rank" : "other bits than one rank's"});
    };
    check("decoding", {3, 1, 2, 1}, shape.spec.experts);
    check("one idle and one with a long prompt", {many, 0, 17, 5}, shape.spec.experts);
    check("every token bound for one rank", {many, 9, many / 2, 1}, shape.spec.top_k);
  }

  const std::string error =
      error_without_rank_one(shape, weights, random_tokens(shape, 3, shape.spec.experts, random));
  report({concat(dtype_name(format), ", a silent rank"), error.starts_with("rank 1 did not answer"),
          error});
}

}  // namespace sluice::checks
