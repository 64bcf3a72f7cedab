#include "backend/cuda/kernels/encode_row.cuh"
#include "backend/cuda/kernels/rows.h"

namespace sluice::cuda {
namespace {

__global__ void embed_kernel(StepView step, MatrixView table, Range tokens, float scale,
                             Rows<float> residual) {
  Token token = step.row_info[blockIdx.x].token;
  // After kNoToken the row is of no use.
  if (token == kPendingToken) token = max(0, step.last_tokens[blockIdx.x]);
  token -= tokens.first;
  const bool is_held = token >= 0 && token < tokens.size;
  if (!is_held) token = 0;
  const char* slab = table.tiles + int64_t{token / kTileRows} * table.lines * kTileBytes;
  const float row_scale = table.scales[token];
  await_inputs();
  for (int col = thread_index(); col < residual.cols; col += block_threads()) {
    const int byte = table.int8 ? col : 2 * col;
    const char* place = slab + byte / kLineBytes * kTileBytes +
                        offset_in_tile(tile_row_of_output(token), byte % kLineBytes);
    const float value =
        table.int8 ? static_cast<float>(load_as<int8_t>(place)) : widen(load_as<Bf16>(place));
    residual[blockIdx.x][col] = is_held ? value * row_scale * scale : 0;
  }
}

// Loads go out in batches, since each would otherwise wait for the one before it.
__device__ void add_expert_rows(const Branch& branch, int row, int col, Octet& hidden) {
  constexpr int kAtOnce = 9;
  const int active_experts = branch.choices.active_experts;
  Octet sums = {};
  for (int first = 0; first < active_experts; first += kAtOnce) {
    uint4 packed[kAtOnce];
    float weights[kAtOnce];
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int entry = row * active_experts + min(first + i, active_experts - 1);
      packed[i] = load_as<uint4>(branch.expert_rows[entry] + col);
      weights[i] = branch.choices.weights[entry];
      experts[i] = branch.choices.experts[entry];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= active_experts) break;
      Octet values;
      widen(experts[i] >= 0 ? packed[i] : make_uint4(0, 0, 0, 0), values);
      for (int j = 0; j < kOctet; ++j) sums[j] = fmaf(weights[i], values[j], sums[j]);
    }
  }
  for (int j = 0; j < kOctet; ++j) hidden[j] = fmaf(branch.scale, sums[j], hidden[j]);
}

// Eight values of the residual stream, brought up to date in memory too. Padding reads as zero.
__device__ void updated_stream(const Branch& branch, Rows<float> residual, int row, int col,
                               Octet& hidden) {
  load_octet(residual[row] + col, hidden);
#pragma unroll 4
  for (int split = 0; split < branch.splits; ++split) {
    Octet share;
    load_octet(branch.shares[split * gridDim.x + row] + col, share);
    for (int j = 0; j < kOctet; ++j) hidden[j] += share[j];
  }
  if (branch.choices.active_experts > 0) add_expert_rows(branch, row, col, hidden);
  for (int j = 0; j < kOctet; ++j) hidden[j] = col + j < residual.cols ? hidden[j] : 0;
  if (branch.splits > 0 || branch.choices.active_experts > 0)
    store_octet(residual[row] + col, hidden);
}

__global__ void __launch_bounds__(kMaxRowThreads)
    add_branch_kernel(Branch branch, Rows<float> residual) {
  await_inputs();
  for_each_octet(residual.cols, [&](int col) {
    Octet hidden;
    updated_stream(branch, residual, static_cast<int>(blockIdx.x), col, hidden);
  });
}

__global__ void __launch_bounds__(kMaxRowThreads)
    norm_kernel(const int32_t* picks, Branch branch, Rows<float> residual, NormView norm,
                EncodedRows out) {
  const auto out_row = static_cast<int>(blockIdx.x);
  const int row = picks != nullptr ? picks[out_row] : out_row;
  auto* const weighted = reinterpret_cast<float*>(staged_row() + residual.stride());
  for_each_octet(residual.cols, [&](int col) {
    Octet weights;
    load_octet(norm.weight + col, weights);
    store_octet(weighted + col, weights);
  });
  await_inputs();

  float sum = 0;
  float squares = 0;
  for_each_octet(residual.cols, [&](int col) {
    Octet hidden;
    Octet values;
    updated_stream(branch, residual, row, col, hidden);
    load_octet(weighted + col, values);
    for (int j = 0; j < kOctet; ++j) {
      sum += hidden[j];
      squares += hidden[j] * hidden[j];
      values[j] *= hidden[j];
    }
    store_octet(weighted + col, values);
  });
  const auto count = static_cast<float>(residual.cols);
  const float mean = norm.bias != nullptr ? block_reduce(sum, Sum()) / count : 0;
  const float variance = block_reduce(squares, Sum()) / count - mean * mean;
  const float inverse_rms = rsqrtf((variance < 0 ? 0 : variance) + norm.eps);
  for_each_octet(residual.cols, [&](int col) {
    Octet values;
    load_octet(weighted + col, values);
    for (float& value : values) value *= inverse_rms;
    for (int j = 0; norm.bias != nullptr && j < kOctet; ++j)
      values[j] += norm.bias[col + j] - mean * inverse_rms * norm.weight[col + j];
    store_octet(staged_row() + col, residual.cols - col, values);
  });
  encode_staged_row(out, out_row);
}

__global__ void __launch_bounds__(kMaxRowThreads)
    carry_kernel(StepView step, Rows<float> from, NormView norm, Rows<float> to) {
  const float* source = from[step.row_info[blockIdx.x].hidden_row];
  await_inputs();
  float squares = 0;
  for (int col = thread_index(); col < from.cols; col += block_threads())
    squares += source[col] * source[col];
  const float mean = block_reduce(squares, Sum()) / static_cast<float>(from.cols);
  const float inverse_rms = rsqrtf(mean + norm.eps);
  for (int col = thread_index(); col < from.cols; col += block_threads())
    to[blockIdx.x][col] = source[col] * norm.weight[col] * inverse_rms;
}

__global__ void __launch_bounds__(kMaxRowThreads)
    gelu_kernel(bool by_tanh, Rows<Bf16> projected, EncodedRows out) {
  await_inputs();
  const auto row = static_cast<int>(blockIdx.x);
  const int cols = out.values.cols;
  for_each_octet(cols, [&](int col) {
    Octet values;
    load_octet(projected[row] + col, cols - col, values);
    for (float& x : values)
      x *= by_tanh ? sigmoid(1.59576912F * (x + 0.044715F * x * x * x))
                   : erfcf(-0.70710678F * x) / 2;
    store_octet(staged_row() + col, cols - col, values);
  });
  encode_staged_row(out, row);
}

__global__ void __launch_bounds__(kMaxRowThreads)
    swiglu_kernel(Rows<Bf16> projected, EncodedRows out) {
  await_inputs();
  const auto row = static_cast<int>(blockIdx.x);
  const int cols = out.values.cols;
  for_each_octet(cols, [&](int col) {
    Octet gate;
    Octet up;
    load_octet(projected[row] + col, cols - col, gate);
    load_octet(projected[row] + cols + col, cols - col, up);
    for (int j = 0; j < kOctet; ++j) up[j] *= silu(gate[j]);
    store_octet(staged_row() + col, cols - col, up);
  });
  encode_staged_row(out, row);
}

}  // namespace

void embed(const Gpu& gpu, const StepView& step, const MatrixView& table, Range tokens, float scale,
           Rows<float> residual) {
  const Grid grid = {.blocks = dim3(step.rows), .threads = std::min(residual.stride(), 512)};
  launch(gpu, embed_kernel, grid, step, table, tokens, scale, residual);
}

void add_branch(const Gpu& gpu, int rows, const Branch& branch, Rows<float> residual) {
  if (rows == 0) return;
  launch(gpu, add_branch_kernel, row_grid(gpu, rows, residual.cols), branch, residual);
}

void add_branch_and_norm(const Gpu& gpu, int rows, const int32_t* picks, const Branch& branch,
                         Rows<float> residual, NormView norm, const EncodedRows& out) {
  if (rows == 0) return;
  const Grid grid = row_grid(gpu, rows, residual.cols, residual.stride() * 4);
  launch(gpu, norm_kernel, grid, picks, branch, residual, norm, out);
}

void gather_norm(const Gpu& gpu, const StepView& step, Rows<float> from, NormView norm,
                 Rows<float> to) {
  if (step.rows == 0) return;
  launch(gpu, carry_kernel, row_grid(gpu, step.rows, from.cols), step, from, norm, to);
}

void gelu(const Gpu& gpu, int rows, bool by_tanh, Rows<Bf16> projected, const EncodedRows& out) {
  launch(gpu, gelu_kernel, row_grid(gpu, rows, out.values.cols), by_tanh, projected, out);
}

void swiglu(const Gpu& gpu, int rows, Rows<Bf16> projected, const EncodedRows& out) {
  launch(gpu, swiglu_kernel, row_grid(gpu, rows, out.values.cols), projected, out);
}

}  // namespace sluice::cuda
