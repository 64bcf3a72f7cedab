#pragma once

#include <span>
#include <vector>

#include "backend/cpu/packing.h"
#include "moe/expert_worker.h"

namespace sluice::cpu {

// Room for some of one layer's routed experts. It keeps those that tokens have lately used most,
// and reads the others from the checkpoint when they are needed.
class ExpertCache {
 public:
  ExpertCache(Context& context, std::vector<FfnWeights> experts, int slots,
              ExpertCacheStats& stats);

  // Gate, up and down of an expert that is here. Slot 0 shows their formats.
  const PackedMatrix* matrices(int expert) const { return slot(slot_of_expert_[expert]); }
  const PackedMatrix* slot(int index) const { return &matrices_[3 * static_cast<size_t>(index)]; }

  // Gives `compute` all the batches, a few at a time, while the disk works on later ones. No expert
  // is read twice.
  void run(std::span<ExpertBatch> batches, FunctionRef<void(std::span<ExpertBatch>)> compute);

 private:
  static constexpr int kNone = -1;

  // The shared expert is always held.
  bool holds(int expert) const {
    return expert >= std::ssize(experts_) || slot_of_expert_[expert] != kNone;
  }
  void count_uses(std::span<const ExpertBatch> batches);
  // Wave number `index` of the missing experts. It may be empty.
  std::span<const int> wave(size_t index) const;
  void prefetch(std::span<const int> experts) const;
  void load(std::span<const int> experts);

  Context& context_;
  std::vector<FfnWeights> experts_;
  ExpertCacheStats& stats_;
  size_t wave_size_;  // experts that are packed together
  size_t waves_ahead_;
  std::vector<PackedMatrix> matrices_;
  std::vector<int> slot_of_expert_;
  std::vector<int> expert_of_slot_;
  std::vector<float> uses_;   // by expert: rows, which count for less as they age
  std::vector<int> missing_;  // in the present call, ascending
};

}  // namespace sluice::cpu
