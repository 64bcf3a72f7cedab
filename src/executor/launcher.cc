#include "executor/launcher.h"

#include <array>
#include <cstdlib>

#include "base/text.h"
#include "comm/mpi_transport.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int kSeveralBySize = 2;
constexpr int kSeveralByRank = 1;

// A variable that shows, from this value up, that a launcher has started several processes.
struct LauncherSign {
  const char* launcher;
  const char* variable;
  int min_value;
  const char* only_with = nullptr;
  const char* not_with = nullptr;
};

// Several launchers set PMI's and PMIx's variables besides their own, so those come last.
constexpr std::array kUnsupportedLaunchers = {
    LauncherSign{"torchrun or a launcher like it", "WORLD_SIZE", kSeveralBySize, "RANK"},
    LauncherSign{"MVAPICH's launcher", "MV2_COMM_WORLD_SIZE", kSeveralBySize},
    LauncherSign{"Flux", "FLUX_JOB_SIZE", kSeveralBySize},
    // SLURM_NTASKS is set in a batch script too, and `srun --pty` gives one shell for all tasks.
    LauncherSign{"Slurm's srun", "SLURM_STEP_NUM_TASKS", kSeveralBySize, nullptr, "SLURM_PTY_PORT"},
    LauncherSign{"Cray PALS", "PALS_LOCAL_SIZE", kSeveralBySize},
    LauncherSign{"Cray PALS", "PALS_RANKID", kSeveralByRank},
    LauncherSign{"MPICH's or Intel MPI's launcher", "PMI_SIZE", kSeveralBySize},
    LauncherSign{"Slurm's srun", "SLURM_PROCID", kSeveralByRank},
    LauncherSign{"a PMIx launcher", "PMIX_RANK", kSeveralByRank},
};

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

int64_t number_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? 0 : std::strtoll(value, nullptr, 10);
}

void refuse_unsupported_launchers() {
  for (const LauncherSign& sign : kUnsupportedLaunchers) {
    const int64_t value = number_in(sign.variable);
    if (value < sign.min_value || (sign.only_with != nullptr && !is_set(sign.only_with)) ||
        (sign.not_with != nullptr && is_set(sign.not_with)))
      continue;
    throw PlanError(
        concat("this is one of several processes that ", sign.launcher, " started (", sign.variable,
               '=', value,
               "), and sluice cannot join those into one engine. Use Open MPI's mpirun, or start "
               "one process with --ep-size N; for a separate engine in each, set --ep-size 1"));
  }
}

}  // namespace

bool joins_mpirun(const EngineOptions& options) {
  if (options.ep_size == 1) return false;
  // mpirun's ranks inherit the variables of whatever started its daemons.
  if (!is_set("OMPI_COMM_WORLD_SIZE")) refuse_unsupported_launchers();
  const int ranks = mpi_world_size();
  if (ranks > 1 && options.ep_size.value_or(ranks) != ranks) {
    throw PlanError(concat("ep_size is ", *options.ep_size, ", but mpirun started ", ranks,
                           " ranks; leave it out"));
  }
  return ranks > 1;
}

int launcher_rank(const EngineOptions& options) {
  return joins_mpirun(options) ? static_cast<int>(number_in("OMPI_COMM_WORLD_RANK")) : 0;
}

}  // namespace sluice
