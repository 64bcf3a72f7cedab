#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/sampling.h"

namespace sluice::cuda {

// The kernel reads its requests from the host's memory and writes its tokens there: no copies.
class CudaSampler : public Sampler {
 public:
  explicit CudaSampler(Context& context);

  void reserve(int vocab_size) override;
  void sample(Buffer& buffer, std::span<const SamplingMetadata> requests,
              std::span<Token> tokens) override;

 private:
  void list_penalties(const SamplingMetadata& request);
  void make_room_for_lists(std::span<const SamplingMetadata> requests);

  Context& context_;
  PinnedMemory draws_;
  PinnedMemory tokens_;
  std::vector<Penalty> penalties_;  // of one request
  PinnedMemory lists_;              // the draws' penalties, biases and masks; doubles as they grow
  std::vector<int32_t> counts_;     // per token of the vocabulary
};

}  // namespace sluice::cuda
