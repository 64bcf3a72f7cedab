#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/packing.h"

namespace sluice::cuda {

// Rows for the experts, and where their results go.
struct ExpertWork {
  EncodedRows in;
  int rows = 0;
  const int* expert_of_entry =
      nullptr;  // [rows, active_experts]; -1 and experts elsewhere are skipped
  // Each takes `rows_per_result` x active_experts unweighted BF16 rows.
  std::span<Bf16* const> results;
  int rows_per_result = 0;
};

// One rank's experts of one layer.
class CudaExperts : public Experts {
 public:
  CudaExperts(Context& context, Packer& packer, const MoeSpec& spec, const MoeWeights& weights,
              const Placement& placement, int rank);

  const int* owners() const { return owners_.data<int>(); }
  int owner_seen_from(int rank, int expert) const { return owners_by_rank_[rank][expert]; }
  // Which forms of a token the routed experts of any rank take.
  bool takes_values() const { return takes_values_; }
  bool takes_codes() const { return takes_codes_; }

  // Groups by expert, then gate and up, SwiGLU, requantisation and down.
  void compute(const ExpertWork& work) const;

  void compute_own(const EncodedRows& in, int rows, Choices choices, Bf16* results) const;

  // The whole operator on one rank. The combine is the branch, which the next norm adds.
  Branch dispatch_ffn(const EncodedRows& in, int rows, Choices choices, float scale) const;

 private:
  struct Scratch {
    Grouping grouping;
    Rows<float> raw_hidden;
    EncodedRows hidden;
    Rows<Bf16> results;
  };

  Scratch lay_out_scratch(BumpAllocator& allocator) const;
  int group_capacity(int entries, int group_rows) const;
  GemmShape shape_for(int rows) const;

  const Context& context_;
  MoeSpec spec_;
  int hidden_size_;
  int expert_count_;  // of all ranks, with the shared one
  int widest_ = 0;    // expert, padded
  bool takes_values_ = false;
  bool takes_codes_ = false;
  bool has_int8_down_ = false;
  PackedMatrices matrices_;
  DeviceMemory views_;
  std::vector<std::vector<int>> owners_by_rank_;
  DeviceMemory owners_;
};

}  // namespace sluice::cuda
