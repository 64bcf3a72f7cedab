// Runs the back end's checks, or a benchmark, on this machine's GPU.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/text.h"
#include "checks/checks.h"
#include "diagnostics/benchmark.h"

namespace sluice::checks {
namespace {

constexpr const char* kUsage = R"(usage: sluice_gpu_check COMMAND [SWITCH]...
  ops [FILTER]            every op against the reference, or those whose names contain FILTER
  model tiny|full         a hybrid MoE model against the CPU, in BF16 and W8A8
  serving                 speculation, the prefix cache and the switches
  moe tiny|full           the MoE layer's bits across batches
  ranks tiny|full         the MoE layer's bits across ranks that share the GPU
  ipc                     the engine's bits on two processes that share the GPU
  bench [NAME=VALUE]...   the speed of the 35B shape or of a model, as JSON. The names: model,
                          quantize, layers, prefill, decode, depth, batch, repeat. The word "then"
                          begins another workload.
The switches, for model and bench: --enforce-eager, --no-overlap-launches, --no-async-scheduling)";

using Arguments = std::span<const std::string>;

EngineOptions take_switches(std::vector<std::string>& arguments) {
  EngineOptions options;
  options.device = "cuda";
  options.enforce_eager = std::erase(arguments, "--enforce-eager") > 0;
  options.overlap_launches = std::erase(arguments, "--no-overlap-launches") == 0;
  options.async_scheduling = std::erase(arguments, "--no-async-scheduling") == 0;
  return options;
}

Target gpu_with(const EngineOptions& switches) {
  Target gpu = real_target("cuda");
  gpu.device.profile.records_graphs = !switches.enforce_eager;
  gpu.device.profile.overlaps_launches = switches.overlap_launches;
  std::cout << gpu.device.isa << ": " << gpu.device.reason << '\n';
  return gpu;
}

Size parse_size(Arguments arguments) {
  if (arguments.size() != 1 || (arguments[0] != "tiny" && arguments[0] != "full"))
    throw std::invalid_argument(kUsage);
  return arguments[0] == "tiny" ? Size::kTiny : Size::kFull;
}

void bench(Arguments arguments, EngineOptions options) {
  static const std::map<std::string, int BenchmarkOptions::*> counts = {
      {"prefill", &BenchmarkOptions::prefill},
      {"decode", &BenchmarkOptions::decode},
      {"depth", &BenchmarkOptions::depth},
      {"batch", &BenchmarkOptions::batch},
      {"repeat", &BenchmarkOptions::repeat}};
  std::vector<BenchmarkOptions> workloads(1);
  workloads.front().shape = "qwen3.5-35b-a3b";
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    const std::string name = argument.substr(0, equals);
    const std::string value = argument.substr(equals + 1);
    BenchmarkOptions& workload = workloads.back();
    if (argument == "then") {
      workloads.push_back(workload);
    } else if (name == "model") {
      workload.model = value;
      workload.shape.clear();
    } else if (name == "quantize") {
      options.quantize = value;
    } else if (name == "layers") {
      workload.layers = std::stoi(value);
    } else if (counts.contains(name)) {
      workload.*counts.at(name) = std::stoi(value);
    } else {
      throw std::invalid_argument(kUsage);
    }
  }
  for (const std::string& report : run_benchmarks(workloads, options)) std::cout << report << '\n';
}

void check_ipc(const Report& report) {
  const auto fork_worker = [](const std::function<void()>& worker) {
    if (fork() != 0) return;
    worker();
    std::exit(EXIT_SUCCESS);
  };
  check_engine_ranks({2, "fused", "w8a8"}, fork_worker, report);
  int status = -1;
  wait(&status);
  report({"the worker's exit", status == 0, concat("status ", status)});
}

// Prints a line for each finding. Returns whether there were some, and all passed.
bool check(const std::string& command, Arguments arguments, const EngineOptions& switches) {
  int passed = 0;
  int failed = 0;
  const Report report = [&](const Finding& finding) {
    ++(finding.passed ? passed : failed);
    std::cout << (finding.passed ? "ok    " : "FAIL  ") << finding.name << ": " << finding.detail
              << std::endl;
  };
  if (command == "ops" && arguments.size() <= 1) {
    check_ops(gpu_with(switches), arguments.empty() ? "" : arguments[0], report);
  } else if (command == "model") {
    const Size size = parse_size(arguments);
    const Target gpu = gpu_with(switches);
    for (const char* quantize : {"none", "w8a8"}) check_model(gpu, size, quantize, report);
    check_model(gpu, size, "none", report, /*expert_device=*/"cpu");
  } else if (command == "serving") {
    const Target gpu = gpu_with(switches);
    check_serving(gpu, report);
    check_switches(gpu, report);
  } else if (command == "moe") {
    const Size size = parse_size(arguments);
    const Target gpu = gpu_with(switches);
    for (const DType format : {DType::kBf16, DType::kInt8})
      check_moe_batches(gpu, size, format, report);
  } else if (command == "ranks") {
    // On a shared GPU, loading a kernel late would wait for the other ranks, which wait for it.
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    const Size size = parse_size(arguments);
    for (const DType format : {DType::kBf16, DType::kInt8}) check_ranks(size, format, report);
  } else if (command == "ipc") {
    check_ipc(report);
  } else {
    throw std::invalid_argument(kUsage);
  }
  std::cout << passed << " of " << passed + failed << " passed\n";
  return passed > 0 && failed == 0;
}

int run(std::vector<std::string> arguments) {
  const EngineOptions switches = take_switches(arguments);
  if (arguments.empty()) throw std::invalid_argument(kUsage);
  const Arguments rest = Arguments(arguments).subspan(1);
  if (arguments[0] != "bench") return check(arguments[0], rest, switches) ? 0 : 1;
  bench(rest, switches);
  return 0;
}

}  // namespace
}  // namespace sluice::checks

int main(int argc, char** argv) {
  try {
    return sluice::checks::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
