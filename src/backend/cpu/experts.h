#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "backend/cpu/encoded_rows.h"
#include "backend/cpu/expert_cache.h"
#include "backend/cpu/router.h"
#include "moe/exchange.h"

namespace sluice::cpu {

// What `dispatch_ffn_combine` works with, which all layers share.
struct MoeWorkspace {
  MoeWorkspace(const Plan& planned, Transport* ranks)
      : plan(planned.moe.value_or(MoePlan())),
        cached_experts(planned.offload.cached_experts),
        transport(ranks) {}

  Exchange& exchange_for(const ExchangeShape& shape);

  const MoePlan plan;
  const int cached_experts;
  ExpertCacheStats cache_stats;
  Transport* const transport;  // null for a rank on its own
  ExchangeLog log;
  std::deque<Exchange> exchanges;  // one for each shape of layer
  Block wire;                      // this rank's tokens, in the wire format
  Block routed_inputs;             // its own and its remote tokens', encoded from the wire format
  Block hidden;          // FP32 [batches, rows, widest expert], only when threads share batches
  Block results;         // BF16 [tokens, active_experts, hidden size]
  Block shared_results;  // FP32 [tokens, hidden size], where that expert runs elsewhere
};

// The experts of one layer that this rank holds, and the shared one.
class CpuExperts final : public Experts, private ExpertWorker {
 public:
  CpuExperts(Context& context, const MoeSpec& spec, const MoeWeights& weights,
             const Placement& placement, MoeWorkspace& workspace);

  void dispatch_ffn_combine(const ForwardBatch& batch, const MoeInputs& inputs, float scale,
                            CpuBuffer& residual) const;

 private:
  int max_batch_rows() const override { return batch_rows_; }
  int batches_at_once() const override { return context_.balanced_tasks(); }
  void accept(int first_input, int count, const std::byte* rows, size_t stride) const override;
  void compute(std::span<ExpertBatch> batches) const override;

  void accept_row(const std::byte* wire, int input, int thread) const;
  void compute_held(std::span<ExpertBatch> batches) const;
  void compute_whole(std::span<const ExpertBatch> batches) const;
  void compute_in_parts(std::span<const ExpertBatch> batches) const;
  void find_inputs(const ExpertBatch& batch, const PackedMatrix& reader, std::byte* scratch,
                   const std::byte** inputs) const;
  // Each does part `part` of `parts` of the outputs. `hidden` is [the batch's rows, widest_].
  void gate_and_up(const ExpertBatch& batch, int part, int parts, float* hidden,
                   std::byte* scratch) const;
  void down(const ExpertBatch& batch, int part, int parts, const float* hidden, std::byte* scratch,
            const ExpertBatch* next = nullptr) const;

  size_t hidden_floats() const { return static_cast<size_t>(batch_rows_) * widest_; }
  const PackedMatrix& matrix(int expert, int index) const {
    if (cache_ && expert < shape_.moe.experts) return cache_->matrices(expert)[index];
    return matrices_[first_matrix_[expert] + index];
  }

  Context& context_;
  MoeWorkspace& workspace_;
  ExchangeShape shape_;
  Exchange& exchange_;
  std::vector<int> owners_;
  std::vector<PackedMatrix> matrices_;  // gate, up and down of each expert held
  std::vector<int> first_matrix_;       // of each expert, if held
  std::unique_ptr<ExpertCache> cache_;  // in their place, if not all routed experts fit
  bool holds_shared_;
  int widest_;
  int rotation_;  // of every routed gate and up, so a token is rotated before it is sent
  int batch_rows_ = kMaxGemmRows;
  EncodedRows routed_inputs_;
  EncodedRows shared_inputs_;  // never on the wire, so never lossy
};

}  // namespace sluice::cpu
