// The operator on its own: two ranks, here threads, each with one token and one of two experts.

#include <sluice/moe.h>
#include <unistd.h>

#include <array>
#include <future>
#include <iostream>

namespace {

using Row = std::array<float, 2>;

Row run_rank(const std::string& name, int rank) {
  using sluice::ElementType;
  auto group = sluice::MoeGroup::join(name, rank, 2);

  // This rank's expert turns (x, y) into (rank + 1) * silu(32 x) * y * (1, -1).
  const auto gain = static_cast<float>(rank + 1);
  const Row gate = {32, 0};
  const Row up = {0, 1};
  const Row down = {gain, -gain};
  const int layer = group.pack({.experts = 2,
                                .top_k = 1,
                                .routed = {.gate = {{gate.data(), ElementType::kF32, {1, 1, 2}}},
                                           .up = {{up.data(), ElementType::kF32, {1, 1, 2}}},
                                           .down = {{down.data(), ElementType::kF32, {1, 2, 1}}}}});

  const Row token = {1, 3};
  const int32_t other_expert = 1 - rank;
  const float weight = 0.5F;
  Row result{};
  group.dispatch_ffn_combine(layer,
                             {.hidden = {token.data(), ElementType::kF32, {1, 2}},
                              .expert_ids = {&other_expert, ElementType::kInt32, {1, 1}},
                              .weights = {&weight, ElementType::kF32, {1, 1}}},
                             result);
  return result;
}

}  // namespace

int main() {
  const std::string name = "example-" + std::to_string(getpid());
  try {
    std::array ranks = {std::async(std::launch::async, run_rank, name, 0),
                        std::async(std::launch::async, run_rank, name, 1)};
    for (auto& rank : ranks) {
      const Row result = rank.get();
      std::cout << result[0] << ' ' << result[1] << '\n';
    }
  } catch (const sluice::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
