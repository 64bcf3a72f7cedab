#pragma once

#include <type_traits>

#include "backend/ascend/kernels/core.h"

namespace sluice::ascend::kernels {

inline constexpr int kCubeTile = 128;

// Sums of products left x right^T, of up to kCubeTile rows of each. Steps of 256 bytes along the
// rows go through four buffers in L1 and two in L0, and results through two, so that loads,
// products and stores all overlap, from one result into the next.
template <typename T>
class Cube {
 public:
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

  AICORE void begin(int rows, int cols) {
    rows_ = rows;
    cols_ = cols;
    is_empty_ = true;
    results_[result_].acquire();
  }

  AICORE void add(Matrix<T> left, Matrix<T> right, int depth) {
    for (int done = 0; done < depth; done += kDepth)
      add_step(left.at(0, done), right.at(0, done), lesser(kDepth, depth - done));
  }

  AICORE void store(Matrix<Sum> to) {
    results_[result_].publish();
    auto target = global_tensor(to, rows_, cols_);
    SumTile sums = sum_tile();
    observe<PIPE_FIX>(target, sums);
    pto::TSTORE(target, sums);
    results_[result_].release();
    result_ ^= 1;
  }

  // Before loading what has just been stored.
  AICORE void await_stores() const { order<PIPE_FIX, PIPE_MTE2>(); }

 private:
  static constexpr int kAny = pto::DYNAMIC;
  static constexpr int kDepth = 256 / sizeof(T);
  static constexpr uint32_t kStepBytes = kCubeTile * 256;

  using StagedLeft = pto::Tile<pto::TileType::Mat, T, kCubeTile, kDepth, pto::BLayout::ColMajor,
                               kAny, kAny, pto::SLayout::RowMajor>;
  using StagedRight = pto::Tile<pto::TileType::Mat, T, kDepth, kCubeTile, pto::BLayout::RowMajor,
                                kAny, kAny, pto::SLayout::ColMajor>;
  using SumTile = pto::TileAccCompact<Sum, kCubeTile, kCubeTile, kAny, kAny>;

  AICORE SumTile sum_tile() const {
    SumTile sums(rows_, cols_);
    pto::TASSIGN(sums, result_ * kCubeTile * kCubeTile * sizeof(Sum));
    return sums;
  }

  AICORE void add_step(Matrix<T> left, Matrix<T> right, int depth) {
    const uint32_t stage = steps_ % 4;
    const uint32_t operand = steps_++ % 2;
    StagedLeft staged_left(rows_, depth);
    StagedRight staged_right(depth, cols_);
    pto::TASSIGN(staged_left, 2 * stage * kStepBytes);
    pto::TASSIGN(staged_right, (2 * stage + 1) * kStepBytes);
    auto left_source = global_tensor(left, rows_, depth);
    auto right_source = global_tensor<T, pto::Layout::DN>(right, cols_, depth);
    stages_[stage].acquire();
    observe<PIPE_MTE2>(staged_left, left_source);
    pto::TLOAD(staged_left, left_source);
    observe<PIPE_MTE2>(staged_right, right_source);
    pto::TLOAD(staged_right, right_source);
    stages_[stage].publish();

    pto::TileLeftCompact<T, kCubeTile, kDepth, kAny, kAny> left_tile(rows_, depth);
    pto::TileRightCompact<T, kDepth, kCubeTile, kAny, kAny> right_tile(depth, cols_);
    pto::TASSIGN(left_tile, operand * kStepBytes);
    pto::TASSIGN(right_tile, operand * kStepBytes);
    operands_[operand].acquire();
    observe<PIPE_MTE1>(left_tile, staged_left);
    pto::TEXTRACT(left_tile, staged_left, 0, 0);
    observe<PIPE_MTE1>(right_tile, staged_right);
    pto::TEXTRACT(right_tile, staged_right, 0, 0);
    stages_[stage].release();
    operands_[operand].publish();

    SumTile sums = sum_tile();
    if (!is_empty_) barrier<PIPE_M>();
    observe<PIPE_M>(sums, left_tile, right_tile);
    if (is_empty_) {
      pto::TMATMUL(sums, left_tile, right_tile);
    } else {
      pto::TMATMUL_ACC(sums, sums, left_tile, right_tile);
    }
    operands_[operand].release();
    is_empty_ = false;
  }

  using Stage = Handoff<PIPE_MTE2, PIPE_MTE1>;
  using Operand = Handoff<PIPE_MTE1, PIPE_M>;
  using Result = Handoff<PIPE_M, PIPE_FIX>;
  const Stage stages_[4] = {Stage(1), Stage(2), Stage(3), Stage(4)};
  const Operand operands_[2] = {Operand(1), Operand(2)};
  const Result results_[2] = {Result(1), Result(2)};
  uint32_t steps_ = 0;
  uint32_t result_ = 0;
  int rows_ = 0;
  int cols_ = 0;
  bool is_empty_ = true;
};

}  // namespace sluice::ascend::kernels
