#pragma once

// What the CUDA back end must get right, on the emulated device and on a real one alike.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/devices.h"
#include "plan/plan.h"

namespace sluice::checks {

struct Target {
  Device device;
  std::function<Backend(const Plan&)> make_backend;
};

inline Target real_target(const std::string& device) {
  return {find_device(device), [](const Plan& plan) { return make_backend(plan); }};
}

struct Finding {
  std::string name;
  bool passed = false;
  std::string detail;
};

using Report = std::function<void(const Finding&)>;

// Only a real GPU is quick enough for the shapes of the 35B model.
enum class Size { kTiny, kFull };

// Every op against the reference back end, or only the cases whose names contain `filter`.
void check_ops(const Target& target, const std::string& filter, const Report& report);

// A hybrid MoE model against the CPU back end, and against itself on a second run.
void check_model(const Target& target, Size size, const std::string& quantize, const Report& report,
                 const std::string& expert_device = "same");

// The engine core with drafts and the prefix cache, against the CPU.
void check_serving(const Target& target, const Report& report);

// Graphs, overlapped launches and async scheduling, each turned off, against all of them on.
void check_switches(const Target& target, const Report& report);

// Routing and experts give a token the same bits alone and in batches of every size.
void check_moe_batches(const Target& target, Size size, DType format, const Report& report);

// The next two call the back end's own classes, so each program compiles them against its own CUDA
// headers.

// Several ranks on one device give the bits of one rank, and a silent rank becomes an error.
void check_ranks(Size size, DType format, const Report& report);

struct RankSetting {
  int ranks;
  const char* moe;
  const char* quantize;
  int tp_size = 1;
};

// Runs a worker in a new thread or process. It is called before the device is first used.
using StartWorker = std::function<void(std::function<void()> worker)>;

// The whole engine, with all of its ranks on one device, gives the bits of one rank.
void check_engine_ranks(const RankSetting& setting, const StartWorker& start_worker,
                        const Report& report);

}  // namespace sluice::checks
