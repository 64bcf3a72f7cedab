#pragma once

#include "backend/cuda/kernels/gemm.h"
#include "backend/cuda/kernels/rows.h"
#include "spec/model_spec.h"

namespace sluice::cuda {

// scores: [splits x rows] shares of the router's logits, then of the shared expert's gate. The
// shared expert comes last, as expert `spec.experts`. `load` counts tokens per expert.
void choose_experts(const Gpu& gpu, int rows, const MoeSpec& spec, Rows<float> scores, int splits,
                    Choices choices, unsigned long long* load);

struct ExpertView {
  MatrixView gate_up;
  MatrixView down;

  constexpr bool is_here() const { return down.outputs > 0; }
};

// Sorts entries, each a (token, expert), by expert and cuts them into groups for the two GEMMs. The
// order within an expert is left to chance, which is harmless: a row's result is its own.
struct Grouping {
  const ExpertView* experts = nullptr;
  int expert_count = 0;
  const int* expert_of_entry = nullptr;  // or -1. Experts that are not here are skipped too.
  int entry_count = 0;
  int group_rows = 0;

  int* entries = nullptr;
  RowGroup* gate_up_groups = nullptr;
  RowGroup* down_groups = nullptr;
  int* group_count = nullptr;
};

void group_by_expert(const Gpu& gpu, const Grouping& grouping);

// Quantises the rows of SwiGLU's output that INT8 down matrices will take. A row's peak needs all
// of its columns, which several of the GEMM's blocks make.
void requantize(const Gpu& gpu, const Grouping& grouping, Rows<float> raw, const EncodedRows& out);

}  // namespace sluice::cuda
