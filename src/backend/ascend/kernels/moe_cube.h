#pragma once

// The cube cores' part of the fused operator. See moe_protocol.h.

#include "backend/ascend/kernels/cube.h"
#include "backend/ascend/kernels/moe_protocol.h"

namespace sluice::ascend::kernels {

template <typename T>
class ExpertProducts {
 public:
  AICORE ExpertProducts(const MoeLaunch& launch, const Windows& windows)
      : launch_(launch), windows_(windows), arrivals_(launch, windows) {}

  AICORE bool run() {
    return multiply({windows_.own() + launch_.window.rows, launch_.hidden}, kArrived,
                    launch_.gate_up, {launch_.gate_up_sums, 2 * launch_.width}, kGateUpDone) &&
           multiply({launch_.hidden_rows, launch_.width}, kHiddenDone, launch_.down,
                    {launch_.down_sums, launch_.hidden}, kDownDone);
  }

 private:
  AICORE bool multiply(Matrix<T> inputs, int inputs_signal, Address stack,
                       Matrix<typename Cube<T>::Sum> sums, int sums_signal) {
    const Matrix<T> weights = {stack, inputs.stride};
    const int outputs = sums.stride;
    for (int wave = 0; wave < kWaves; ++wave) {
      WaveTasks tasks(launch_, arrivals_, wave, {kCubeTile, kProductCols, outputs, cube_cores()},
                      turns_);
      int done = 0;
      for (ExpertTask task; tasks.next(task); done += task.rows) {
        if (done == 0 && !windows_.await_total(inputs_signal + wave, arrivals_.wave_rows(wave)))
          return false;
        cube_.begin(task.rows, task.cols);
        cube_.add(inputs.at(task.first_row),
                  weights.at(int64_t{task.expert} * outputs + task.first_col), inputs.stride);
        cube_.store(sums.at(task.first_row, task.first_col));
      }
      if (done > 0) barrier<PIPE_ALL>();
      windows_.add(launch_.rank, sums_signal + wave, done);
    }
    return true;
  }

  const MoeLaunch& launch_;
  const Windows& windows_;
  const Arrivals arrivals_;
  Turns turns_{cube_index(), cube_cores()};
  Cube<T> cube_;
};

template <typename T>
AICORE void run_moe_cube(const MoeLaunch& launch) {
  const Windows windows(launch);
  if (!windows.has_failed() && windows.await_counts() && ExpertProducts<T>(launch, windows).run())
    windows.add(launch.rank, kFinished, 1);
}

AICORE inline void run_on_cube(const MoeLaunch& launch) {
  launch.is_int8 != 0 ? run_moe_cube<int8_t>(launch) : run_moe_cube<bfloat16_t>(launch);
}

}  // namespace sluice::ascend::kernels
