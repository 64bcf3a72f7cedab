#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/packing.h"

namespace sluice::cuda {

// Rows for the experts, and where their results go.
struct ExpertWork {
  EncodedRows in;
  int rows = 0;
  const int* expert_of_entry = nullptr;  // [rows, slots]: an index of the experts here, or -1
  int expected_per_expert = 0;           // rows; it only chooses the GEMMs' shape
  // Each takes `rows_per_result` x slots unweighted BF16 rows.
  std::span<Bf16* const> results;
  int rows_per_result = 0;
};

// The experts of one layer that live on this device, the shared one last.
class CudaExperts : public Experts {
 public:
  CudaExperts(Context& context, Packer& packer, const MoeSpec& spec,
              const std::vector<const FfnWeights*>& experts, int hidden_size, int max_rows);

  // Groups by expert, then gate and up, SwiGLU, requantisation and down, in three kernels.
  void compute(const ExpertWork& work) const;

  // The whole operator on one rank. The combine is the branch, which the next norm adds.
  Branch dispatch_ffn(const EncodedRows& in, int rows, Choices choices, float scale) const;

 private:
  struct Scratch {
    Grouping grouping;
    Rows<float> raw_hidden;
    EncodedRows hidden;
    Rows<Bf16> results;
  };

  Scratch carve_scratch(Carver& carver) const;
  int most_groups(int entries, int group_rows) const;
  GemmShape shape_for(int expected_per_expert) const;

  const Context& context_;
  MoeSpec spec_;
  int hidden_size_;
  int max_rows_;
  int expert_count_;
  int widest_ = 0;  // expert, padded
  PackedMatrices matrices_;
  DeviceMemory views_;
};

}  // namespace sluice::cuda
