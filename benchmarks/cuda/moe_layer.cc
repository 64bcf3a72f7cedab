// Times one MoE layer of Qwen3.5-35B-A3B on the GPU under a CUDA graph: from encoded rows and a
// given routing to the weighted sum in the residual stream. As in the model, the last kernel also
// norms and quantises the next input, so that cost is counted. Prints one JSON object.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <numeric>
#include <random>
#include <set>

#include <nlohmann/json.hpp>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/experts.h"
#include "backend/cuda/rates.h"
#include "backend/cuda/steps.h"
#include "base/text.h"
#include "checkpoint/random_tensors.h"

namespace sluice::cuda {
namespace {

constexpr int kHidden = 2048;
constexpr MoeSpec kSpec = {.experts = 256, .top_k = 8, .width = 512, .shared_width = 512};
constexpr int kMaxTokens = 8192;
// A graph goes through this many layers, so that no call finds its weights in L2.
constexpr int kLayers = 8;

std::unique_ptr<CudaExperts> random_layer(Context& context, Packer& packer, int layer,
                                          DType format) {
  MoeWeights weights;
  std::vector<FfnWeights>& experts = weights.experts;
  for (int expert = 0; expert <= kSpec.experts; ++expert) {
    const auto matrix = [&](const char* name, int rows, int cols) {
      return random_weight(concat(layer, name, expert), Role::kExperts, rows, cols, format,
                           1 / std::sqrt(static_cast<float>(cols)));
    };
    experts.push_back({matrix("gate", kSpec.width, kHidden), matrix("up", kSpec.width, kHidden),
                       matrix("down", kHidden, kSpec.width)});
  }
  weights.shared = experts.back();
  experts.pop_back();
  return std::make_unique<CudaExperts>(context, packer, kSpec, weights,
                                       Placement::contiguous(kSpec.experts, 1), 0);
}

struct RandomRouting {
  RandomRouting(const Context& context, int tokens, std::mt19937& random) {
    std::vector<int> all(kSpec.experts);
    std::iota(all.begin(), all.end(), 0);
    std::vector<int> chosen;
    for (int token = 0; token < tokens; ++token) {
      std::ranges::sample(all, std::back_inserter(chosen), kSpec.top_k, random);
      chosen.push_back(kSpec.experts);
    }
    experts_hit = static_cast<int>(std::set(chosen.begin(), chosen.end()).size());
    experts = context.copy_of(chosen);
    weights = context.copy_of(std::vector(chosen.size(), 1.0F / kSpec.top_k));
  }

  DeviceMemory experts;
  DeviceMemory weights;
  int experts_hit = 0;
};

double median_seconds(const Context& context, FunctionRef<void()> calls) {
  constexpr int kTrials = 7;
  constexpr int kReplays = 10;
  GraphCache graphs(context);
  std::vector<double> seconds;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int replay = 0; replay < kReplays; ++replay) graphs.run(&graphs, {}, calls);
    context.synchronize();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds.push_back(elapsed.count() / kReplays);
  }
  std::ranges::sort(seconds);
  return seconds[kTrials / 2];
}

nlohmann::json time_layers() {
  const Limits limits = {.max_batched_tokens = kMaxTokens};
  const Plan plan = plan_without_model(find_device(), {}, limits);
  Context context(plan);
  Packer packer(context, plan.threads);
  const double bandwidth = measure_rates(context).bytes_per_second;
  CudaBuffer in(context, BufferKind::kMatrixInput, kHidden);
  const CudaBuffer residual(context, BufferKind::kResidual, kHidden);
  const CudaBuffer next(context, BufferKind::kMatrixInput, kHidden);
  const DeviceMemory ones = context.copy_of(std::vector(kHidden, 1.0F));
  const NormView norm = {.weight = ones.data<float>(), .eps = 1e-6F};
  in.write(kHidden,
           random_weight("x", Role::kVector, kMaxTokens, kHidden, DType::kBf16, 1).read_floats());

  nlohmann::json results;
  std::mt19937 random(1);
  for (const DType format : {DType::kBf16, DType::kInt8}) {
    std::vector<std::unique_ptr<CudaExperts>> layers(kLayers);
    for (int i = 0; i < kLayers; ++i) layers[i] = random_layer(context, packer, i, format);
    for (const int tokens : {1, 16, 512, kMaxTokens}) {
      std::vector<RandomRouting> routings;
      double weight_bytes = 0;
      for (int i = 0; i < kLayers; ++i) {
        const int hit = routings.emplace_back(context, tokens, random).experts_hit;
        weight_bytes += 3.0 * hit * kHidden * kSpec.width * dtype_bytes(format);
      }
      const double seconds = median_seconds(context, [&] {
        for (int i = 0; i < kLayers; ++i) {
          const Choices choices = {routings[i].experts.data<int>(),
                                   routings[i].weights.data<float>(), kSpec.active_experts()};
          const Branch branch = layers[i]->dispatch_ffn(in.encoded(), tokens, choices, 1);
          add_branch_and_norm(context.gpu(), tokens, nullptr, branch, residual.floats(), norm,
                              next.encoded());
        }
      });
      results.push_back({{"format", format == DType::kInt8 ? "w8a8" : "bf16"},
                         {"tokens", tokens},
                         {"microseconds", 1e6 * seconds / kLayers},
                         {"share_of_limit", weight_bytes / bandwidth / seconds}});
    }
  }
  return {{"bandwidth_gb_s", bandwidth / 1e9}, {"results", results}};
}

}  // namespace
}  // namespace sluice::cuda

int main() {
  try {
    std::cout << sluice::cuda::time_layers() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
