// Runs the back end's checks, or a benchmark, on this machine's GPU.

#include <cstdlib>
#include <iostream>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "checks/checks.h"
#include "diagnostics/benchmark.h"

namespace sluice::checks {
namespace {

constexpr const char* kUsage = R"(usage: sluice_gpu_check COMMAND
  ops [FILTER]            every op against the reference, or those whose names contain FILTER
  model tiny|full         a hybrid MoE model against the CPU, in BF16 and W8A8
  moe tiny|full           the MoE layer's bits across batches
  ranks tiny|full         the MoE layer's bits across ranks that share the GPU
  bench [NAME=VALUE]...   the 35B shape's speed, as JSON. The names: quantize, layers, prefill,
                          decode, depth, batch, repeat, max_num_batched_tokens)";

using Arguments = std::span<const std::string>;

Size parse_size(Arguments arguments) {
  if (arguments.size() != 1 || (arguments[0] != "tiny" && arguments[0] != "full"))
    throw std::invalid_argument(kUsage);
  return arguments[0] == "tiny" ? Size::kTiny : Size::kFull;
}

void bench(Arguments arguments) {
  BenchmarkOptions benchmark;
  benchmark.shape = "qwen3.5-35b-a3b";
  EngineOptions options;
  options.device = "cuda";
  const std::map<std::string, int*> counts = {{"prefill", &benchmark.prefill},
                                              {"decode", &benchmark.decode},
                                              {"depth", &benchmark.depth},
                                              {"batch", &benchmark.batch},
                                              {"repeat", &benchmark.repeat}};
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos) throw std::invalid_argument(kUsage);
    const std::string name = argument.substr(0, equals);
    const std::string value = argument.substr(equals + 1);
    if (name == "quantize") {
      options.quantize = value;
    } else if (name == "layers") {
      benchmark.layers = std::stoi(value);
    } else if (name == "max_num_batched_tokens") {
      options.max_num_batched_tokens = std::stoi(value);
    } else if (counts.contains(name)) {
      *counts.at(name) = std::stoi(value);
    } else {
      throw std::invalid_argument(kUsage);
    }
  }
  std::cout << run_benchmarks({benchmark}, options).front() << '\n';
}

// Prints a line for each finding. Returns whether there were some, and all passed.
bool check(const std::string& command, Arguments arguments) {
  int passed = 0;
  int failed = 0;
  const Report report = [&](const Finding& finding) {
    ++(finding.passed ? passed : failed);
    std::cout << (finding.passed ? "ok    " : "FAIL  ") << finding.name << ": " << finding.detail
              << std::endl;
  };
  const auto gpu = [] { return real_target("cuda"); };
  if (command == "ops" && arguments.size() <= 1) {
    check_ops(gpu(), arguments.empty() ? "" : arguments[0], report);
  } else if (command == "model") {
    const Size size = parse_size(arguments);
    for (const char* quantize : {"none", "w8a8"}) check_model(gpu(), size, quantize, report);
    if (size == Size::kTiny) check_serving(gpu(), report);
  } else if (command == "moe") {
    const Size size = parse_size(arguments);
    for (const DType format : {DType::kBf16, DType::kInt8})
      check_moe_batches(gpu(), size, format, report);
  } else if (command == "ranks") {
    // On a shared GPU, loading a kernel late would wait for the other ranks, which wait for it.
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    const Size size = parse_size(arguments);
    for (const DType format : {DType::kBf16, DType::kInt8}) check_ranks(size, format, report);
  } else {
    throw std::invalid_argument(kUsage);
  }
  std::cout << passed << " of " << passed + failed << " passed\n";
  return passed > 0 && failed == 0;
}

int run(Arguments arguments) {
  if (arguments.empty()) throw std::invalid_argument(kUsage);
  if (arguments[0] != "bench") return check(arguments[0], arguments.subspan(1)) ? 0 : 1;
  bench(arguments.subspan(1));
  return 0;
}

}  // namespace
}  // namespace sluice::checks

int main(int argc, char** argv) {
  try {
    return sluice::checks::run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
