#pragma once

// The delta rule, 64 tokens at a time. With S the state at the chunk's start, d_i its decay at
// token i, and d_ij = d_i / d_j:
//
//   A_ij = beta_i d_ij k_i.k_j for j < i        solver = (I + A)^-1 diag(beta)
//   attention_ij = d_ij q_i.k_j for j <= i      state_solver = -solver diag(d)
//
//   updates U = solver V + state_solver K S
//   results O = diag(d) Q S + attention U
//   S' = d_last S + (diag(d_last / d) K)^T U
//
// No exponent is above 0, so any decay is safe. All chunks find their matrices at once, here. What
// remains is sums of products, which the cube cores chain through the chunks by themselves.

#include "backend/ascend/kernels/delta_views.h"
#include "backend/ascend/kernels/vector.h"

namespace sluice::ascend::kernels {

class ChunkSolver {
 public:
  AICORE explicit ChunkSolver(const DeltaLaunch& launch) : launch_(launch), views_(launch) {}

  AICORE void run() {
    for (int task = vector_index(); task < launch_.chunks * launch_.value_heads;
         task += vector_cores()) {
      index_ = task / launch_.value_heads;
      head_ = task % launch_.value_heads;
      const auto chunk = read_entry<DeltaChunk>(launch_.chunk_table, index_);
      first_row_ = chunk.first_row;
      rows_ = chunk.rows;
      find_decays();
      weigh_dots();
      solve();
      prepare_operands();
    }
  }

 private:
  static constexpr uint32_t kSquareBytes = kChunkTokens * kChunkTokens * 4;
  static constexpr uint32_t kInput = 0;  // this, kOutput and kWork hold two squares or a wide tile
  static constexpr uint32_t kOutput = kInput + 2 * kSquareBytes;
  static constexpr uint32_t kWork = kOutput + 2 * kSquareBytes;
  static constexpr uint32_t kDecays = kWork + 2 * kSquareBytes;  // d_ij
  static constexpr uint32_t kLower = kDecays + kSquareBytes;     // A
  static constexpr uint32_t kInverse = kLower + kSquareBytes;
  // A value for each token.
  static constexpr uint32_t kGateInputs = kInverse + kSquareBytes;  // two
  static constexpr uint32_t kBetas = kGateInputs + 2 * 4 * kChunkTokens;
  static constexpr uint32_t kSoFar = kBetas + 4 * kChunkTokens;   // d
  static constexpr uint32_t kToCome = kSoFar + 4 * kChunkTokens;  // d_last / d
  static constexpr uint32_t kWhole = kToCome + 4 * kChunkTokens;  // d_last, for all 64
  static_assert(kWhole + 4 * kChunkTokens <= kUnifiedBytes);

  static AICORE auto square(uint32_t offset, int rows, int cols) {
    return tile_at<float, kChunkTokens, kChunkTokens>(offset, rows, cols);
  }
  AICORE auto square(uint32_t offset) const { return square(offset, rows_, rows_); }
  AICORE auto wide(uint32_t offset, int cols) const {
    return tile_at<float, kChunkTokens, kMaxDeltaDim>(offset, rows_, cols);
  }
  AICORE auto row(uint32_t offset) const { return row_at<kChunkTokens>(offset, rows_); }
  AICORE auto column(uint32_t offset) const { return column_at<kChunkTokens>(offset, rows_); }

  template <typename AnyTile>
  AICORE void hand_on(uint64_t member, AnyTile tile) const {
    store(views_.of_chunk(index_, head_, member), tile);
  }

  AICORE void find_decays() const {
    const auto identity = square(kInput, kChunkTokens, kChunkTokens);
    const auto triangle = square(kInput + kSquareBytes);
    const Matrix<float> patterns = {launch_.patterns, kChunkTokens};
    constexpr uint32_t kLogDecays = kGateInputs + 4 * kChunkTokens;
    input_.acquire();
    load(identity, patterns);
    load(triangle, patterns.at(kChunkTokens));
    load(row(kGateInputs), views_.gates(kBeta, head_, first_row_));
    load(row(kLogDecays), views_.gates(kLogDecay, head_, first_row_));
    input_.publish();
    scale(row(kBetas), row(kGateInputs), 1.0F);
    scale(square(kInverse), square(kInput), 1.0F);

    // The logarithms of d and of d_last.
    const auto repeated = square(kWork, kChunkTokens, rows_);
    repeat_row(repeated, row(kLogDecays));
    sum_rows(column_at<kChunkTokens>(kWhole, kChunkTokens), repeated,
             square(kLower, kChunkTokens, rows_));
    multiply(square(kWork), square(kWork), triangle);
    sum_rows(column(kSoFar), square(kWork), square(kLower));

    repeat_row(square(kWork), row(kSoFar));
    subtract_column(square(kDecays), square(kWork), column(kSoFar));
    scale(square(kDecays), square(kDecays), -1.0F);
    at_most(square(kDecays), square(kDecays), 0.0F);
    exponential(square(kDecays), square(kDecays));
    multiply(square(kDecays), square(kDecays), triangle);

    subtract(row(kToCome), row(kWhole), row(kSoFar));
    at_most(row(kToCome), row(kToCome), 0.0F);
    exponential(row(kToCome), row(kToCome));
    exponential(row(kSoFar), row(kSoFar));
    const auto whole = row_at<kChunkTokens>(kWhole, kChunkTokens);
    exponential(whole, whole);
    output_.acquire();
    scale_cols(square(kOutput, kChunkTokens, kChunkTokens), identity, whole);
    input_.release();
    output_.publish();
    hand_on(offsetof(ChunkMatrices, whole_decay), square(kOutput, kChunkTokens, kChunkTokens));
    output_.release();
  }

  AICORE void weigh_dots() const {
    input_.acquire();
    load(square(kInput), views_.dots(index_, head_));
    load(square(kInput + kSquareBytes), views_.dots(index_, head_).at(kChunkTokens));
    input_.publish();
    multiply(square(kLower), square(kInput + kSquareBytes), square(kDecays));
    output_.acquire();
    multiply(square(kOutput), square(kInput), square(kDecays));
    input_.release();
    output_.publish();
    hand_on(offsetof(ChunkMatrices, attention), square(kOutput));
    output_.release();
    scale_rows(square(kLower), square(kLower), column(kBetas));
  }

  // By forward substitution, from the identity.
  AICORE void solve() const {
    for (int token = 1; token < rows_; ++token) {
      const uint32_t offset = token * kChunkTokens * 4;
      scale_rows(square(kWork, token, rows_), square(kInverse, token, rows_),
                 column_at<kChunkTokens>(kLower + offset, token));
      sum_cols(row(kDecays), square(kWork, token, rows_));
      subtract(row(kInverse + offset), row(kInverse + offset), row(kDecays));
    }
    const auto state_solver = square(kOutput + kSquareBytes);
    output_.acquire();
    scale_cols(square(kOutput), square(kInverse), row(kBetas));
    scale_cols(state_solver, square(kOutput), row(kSoFar));
    scale(state_solver, state_solver, -1.0F);
    output_.publish();
    hand_on(offsetof(ChunkMatrices, solver), square(kOutput));
    hand_on(offsetof(ChunkMatrices, state_solver), state_solver);
    output_.release();
  }

  AICORE void prepare_operands() const {
    const int key_dim = launch_.key_dim;
    fetch(views_.queries(first_row_, head_), key_dim);
    output_.acquire();
    scale_rows(wide(kOutput, key_dim), wide(kWork, key_dim), column(kSoFar));
    output_.publish();
    hand_on(offsetof(ChunkMatrices, queries), wide(kOutput, key_dim));
    output_.release();

    fetch(views_.keys(first_row_, head_), key_dim);
    scale_rows(wide(kWork, key_dim), wide(kWork, key_dim), column(kToCome));
    hand_on_transposed(offsetof(ChunkMatrices, keys_by_dim), key_dim);
    fetch(views_.values(first_row_, head_), launch_.value_dim);
    hand_on_transposed(offsetof(ChunkMatrices, values_by_dim), launch_.value_dim);
  }

  // Into kWork.
  AICORE void fetch(Matrix<float> from, int cols) const {
    input_.acquire();
    load(wide(kInput, cols), from);
    input_.publish();
    scale(wide(kWork, cols), wide(kInput, cols), 1.0F);
    input_.release();
  }

  AICORE void hand_on_transposed(uint64_t member, int dims) const {
    const auto by_dim = tile_at<float, kMaxDeltaDim, kChunkTokens>(kOutput, dims, rows_);
    output_.acquire();
    transpose(by_dim, wide(kWork, dims),
              tile_at<float, kMaxDeltaDim, kChunkTokens>(kDecays, dims, rows_));
    output_.publish();
    hand_on(member, by_dim);
    output_.release();
  }

  const DeltaLaunch& launch_;
  const DeltaViews views_;
  const Input input_{1};
  const Output output_{1};
  int index_ = 0;
  int head_ = 0;
  int first_row_ = 0;
  int rows_ = 0;
};

}  // namespace sluice::ascend::kernels
