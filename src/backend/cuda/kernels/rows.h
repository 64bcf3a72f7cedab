#pragma once

#include "backend/cuda/kernels/views.h"
#include "spec/partition.h"

namespace sluice::cuda {

// Per token and active expert. An expert of -1 is skipped, but a NaN weight still spoils the
// token's sum.
struct Choices {
  int* experts = nullptr;
  float* weights = nullptr;
  int active_experts = 0;
};

// What a branch has computed and the residual stream has yet to take. The next norm adds it, which
// saves a kernel and a pass over the stream.
struct Branch {
  Rows<float> shares = {};  // [splits x rows]: the result of a split GEMM
  int splits = 0;

  Rows<Bf16> expert_rows = {};  // [rows x active_experts], unweighted
  Choices choices = {};
  float scale = 1;  // on the weighted sum
};

struct NormView {
  const float* weight = nullptr;  // padded like a row
  const float* bias = nullptr;    // likewise, for a layer norm
  float eps = 0;
};

void embed(const Gpu& gpu, const StepView& step, const MatrixView& table, Range tokens, float scale,
           Rows<float> residual);

void add_branch(const Gpu& gpu, int rows, const Branch& branch, Rows<float> residual);

// Adds the branch, if there is one. Row i of `out` comes from row picks[i], or i if that is null.
void add_branch_and_norm(const Gpu& gpu, int rows, const int32_t* picks, const Branch& branch,
                         Rows<float> residual, NormView norm, const EncodedRows& out);

void gather_norm(const Gpu& gpu, const StepView& step, Rows<float> from, NormView norm,
                 Rows<float> to);

void gelu(const Gpu& gpu, int rows, bool by_tanh, Rows<Bf16> projected, const EncodedRows& out);
void swiglu(const Gpu& gpu, int rows, Rows<Bf16> projected, const EncodedRows& out);

}  // namespace sluice::cuda
