#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/encoded_rows.h"
#include "backend/cpu/router.h"

namespace sluice::cpu {

// Some of the rows that go to one expert: a range of `MoeWorkspace::pairs`.
struct ExpertBatch {
  int expert = 0;
  int first = 0;
  int rows = 0;
};

// The working memory of `dispatch_ffn_combine`, which all layers share.
// A pair is a token and one of its slots, numbered token * slots + slot.
struct MoeWorkspace {
  std::vector<int32_t> pairs;  // grouped by expert
  std::vector<int32_t> cursors;
  std::vector<ExpertBatch> batches;
  Block hidden;   // FP32 [pairs, widest expert], only when threads share batches
  Block results;  // BF16 [pairs, hidden size]
};

class CpuExperts : public Experts {
 public:
  CpuExperts(Context& context, const MoeSpec& spec, const MoeWeights& weights,
             MoeWorkspace& workspace);

  void dispatch_ffn_combine(const CpuBuffer& in, int rows, const CpuRouting& routing, float scale,
                            CpuBuffer& residual) const;

 private:
  void group_by_expert(int rows, const CpuRouting& routing) const;
  void run_batches() const;
  // Each does part `part` of `parts` of the outputs. `hidden` is [batch.rows, widest_].
  void gate_and_up(const ExpertBatch& batch, int part, int parts, float* hidden) const;
  void down(const ExpertBatch& batch, int part, int parts, const float* hidden,
            std::byte* scratch) const;

  const PackedMatrix& matrix(int expert, int index) const { return matrices_[3 * expert + index]; }

  Context& context_;
  MoeSpec spec_;
  MoeWorkspace& workspace_;
  std::vector<PackedMatrix> matrices_;  // gate, up and down of each expert, the shared one last
  int hidden_size_;
  int widest_;
  int batch_rows_;
  EncodedRows inputs_;
};

}  // namespace sluice::cpu
