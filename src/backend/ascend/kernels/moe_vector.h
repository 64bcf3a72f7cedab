#pragma once

// The vector cores' part of the fused operator, from the dispatch on. See moe_protocol.h.

#include "backend/ascend/kernels/moe_dispatch.h"

namespace sluice::ascend::kernels {

template <typename T>
class ExpertRows {
 public:
  AICORE ExpertRows(const MoeLaunch& launch, const Windows& windows, const Input& input,
                    const Output& output)
      : launch_(launch),
        windows_(windows),
        input_(input),
        output_(output),
        arrivals_(launch, windows) {}

  AICORE bool run() { return activate() && send_results() && combine(); }

 private:
  static constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;
  using Sum = std::conditional_t<kIsInt8, int32_t, float>;

  AICORE bool await_products(int signal, int wave, int outputs) const {
    return windows_.await_total(signal + wave,
                                arrivals_.wave_rows(wave) * blocks_of(outputs, kProductCols));
  }

  AICORE bool activate() {
    const int width = launch_.width;
    for (int wave = 0; wave < kWaves; ++wave) {
      WaveTasks tasks(launch_, arrivals_, wave, {kBlockRows, width, width, vector_cores()}, turns_);
      int done = 0;
      for (ExpertTask task; tasks.next(task); done += task.rows) {
        if (done == 0 && !await_products(kGateUpDone, wave, 2 * width)) return false;
        activate_rows(task);
      }
      if (done > 0) barrier<PIPE_ALL>();
      windows_.add(launch_.rank, kHiddenDone + wave, done);
    }
    return true;
  }

  AICORE void activate_rows(const ExpertTask& task) const {
    const int width = launch_.width;
    const SummedRows<Sum, true> source = {
        input_, Matrix<Sum>{launch_.gate_up_sums, 2 * width}.at(task.first_row),
        Matrix<float>{launch_.gate_up_scales, 2 * width}.at(task.expert),
        Matrix<float>{windows_.own() + launch_.window.scales, kBlockRows}.at(0, task.first_row)};
    const Matrix<T> hidden = Matrix<T>{launch_.hidden_rows, width}.at(task.first_row);
    if constexpr (kIsInt8) {
      quantize_rows(source, output_, task.rows, hidden, ub::kScales);
      output_.acquire();
      scale(row_at<kBlockRows>(ub::kOutput, task.rows), row_at<kBlockRows>(ub::kScales, task.rows),
            1.0F);
      output_.publish();
      store(hidden_scales(task), row_at<kBlockRows>(ub::kOutput, task.rows));
      output_.release();
    } else {
      for (int col = 0; col < width; col += kBlockCols) {
        const int cols = lesser(kBlockCols, width - col);
        source.compute(task.rows, col, cols);
        round_block(output_, task.rows, cols);
        store(hidden.at(0, col), block_at<T>(ub::kOutput, task.rows, cols));
        output_.release();
      }
    }
  }

  AICORE Matrix<float> hidden_scales(const ExpertTask& task) const {
    return Matrix<float>{launch_.hidden_scales, kBlockRows}.at(0, task.first_row);
  }

  AICORE Matrix<bfloat16_t> results_on(int rank) const {
    return {launch_.windows[rank] + launch_.window.results, launch_.hidden};
  }

  AICORE bool send_results() {
    const int hidden = launch_.hidden;
    int pieces[kMaxRanks] = {};
    for (int wave = 0; wave < kWaves; ++wave) {
      WaveTasks tasks(launch_, arrivals_, wave, {kBlockRows, kBlockCols, hidden, vector_cores()},
                      turns_);
      bool is_ready = false;
      for (ExpertTask task; tasks.next(task); is_ready = true) {
        if (!is_ready && !await_products(kDownDone, wave, hidden)) return false;
        const SummedRows<Sum, false> source = {
            input_, Matrix<Sum>{launch_.down_sums, hidden}.at(task.first_row),
            Matrix<float>{launch_.down_scales, hidden}.at(task.expert), hidden_scales(task)};
        source.compute(task.rows, task.first_col, task.cols);
        round_block(output_, task.rows, task.cols);
        const Address origins = windows_.own() + launch_.window.origins + 4ULL * task.first_row;
        refresh(origins, 4ULL * task.rows);
        for (int row = 0; row < task.rows; ++row) {
          const auto origin = read_global<int32_t>(origins + 4ULL * row);
          store(results_on(origin % kMaxRanks).at(origin / kMaxRanks, task.first_col),
                row_at<kBlockCols, bfloat16_t>(ub::kOutput + row * kBlockCols * 2, task.cols));
          ++pieces[origin % kMaxRanks];
        }
        output_.release();
      }
    }
    barrier<PIPE_ALL>();
    for (int rank = 0; rank < launch_.ranks; ++rank) windows_.add(rank, kReturned, pieces[rank]);
    return true;
  }

  // Every core waits, so that no result is still on its way when the counters are cleared.
  AICORE bool combine() {
    const int pairs = launch_.tokens * launch_.top_k;
    if (!windows_.await_total(kReturned, pairs * blocks_of(launch_.hidden, kBlockCols)))
      return false;
    const int col_blocks = blocks_of(launch_.residual_cols, kBlockCols);
    for (int task = vector_index(); task < launch_.tokens * col_blocks; task += vector_cores()) {
      const int col = task % col_blocks * kBlockCols;
      combine_block(task / col_blocks, col, lesser(kBlockCols, launch_.residual_cols - col));
    }
    return true;
  }

  AICORE void combine_block(int token, int col, int cols) const {
    const auto residual = Matrix<float>{launch_.residual, launch_.residual_cols}.at(token, col);
    const auto total = row_at<kBlockCols>(ub::kOther, cols);
    const auto part = row_at<kBlockCols>(ub::kSpare, cols);
    for (int first = 0; first < launch_.top_k; first += kBlockRows) {
      const int rows = lesser(kBlockRows, launch_.top_k - first);
      const auto values = block_at(ub::kValues, rows, cols);
      input_.acquire();
      load(block_at<bfloat16_t>(ub::kInputs, rows, cols),
           results_on(launch_.rank).at(token * launch_.top_k + first, col));
      load(row_at<kBlockRows>(ub::kRowInputs, rows),
           Matrix<float>{launch_.weights, launch_.top_k}.at(token, first));
      if (first == 0) load(row_at<kBlockCols>(ub::kColInputs, cols), residual);
      input_.publish();
      if (first == 0) scale(total, row_at<kBlockCols>(ub::kColInputs, cols), 1.0F);
      convert(values, block_at<bfloat16_t>(ub::kInputs, rows, cols));
      scale_rows(values, values, column_at<kBlockRows>(ub::kRowInputs, rows));
      input_.release();
      sum_cols(part, values);
      scale(part, part, launch_.scale);
      add(total, total, part);
    }
    output_.acquire();
    scale(row_at<kBlockCols>(ub::kOutput, cols), total, 1.0F);
    output_.publish();
    store(residual, row_at<kBlockCols>(ub::kOutput, cols));
    output_.release();
  }

  const MoeLaunch& launch_;
  const Windows& windows_;
  const Input& input_;
  const Output& output_;
  const Arrivals arrivals_;
  Turns turns_{vector_index(), vector_cores()};
};

// No rank adds to a counter again until it has this rank's counts of the next launch.
AICORE inline void prepare_next_launch(const MoeLaunch& launch, const Windows& windows) {
  constexpr int kWords = kEpoch * kSignalBytes / 4;
  if (!windows.await_total(kFinished, cube_cores() + vector_cores())) return;
  const auto zeros = row_at<kWords, int32_t>(ub::kValues, kWords);
  fill(zeros, 0);
  order<PIPE_V, PIPE_MTE3>(2);
  store(Matrix<int32_t>{windows.own(), kWords}, zeros);
  windows.set(launch.rank, kEpoch, windows.next_epoch());
}

template <typename T>
AICORE void run_moe_vector(const MoeLaunch& launch) {
  const Windows windows(launch);
  const Input input(1);
  const Output output(1);
  if (windows.has_failed() || !Dispatch<T>(launch, windows, input, output).run() ||
      !ExpertRows<T>(launch, windows, input, output).run())
    return;
  windows.add(launch.rank, kFinished, 1);
  if (vector_index() == 0) prepare_next_launch(launch, windows);
}

AICORE inline void run_on_vector(const MoeLaunch& launch) {
  launch.is_int8 != 0 ? run_moe_vector<int8_t>(launch) : run_moe_vector<bfloat16_t>(launch);
}

}  // namespace sluice::ascend::kernels
