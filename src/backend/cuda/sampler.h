#pragma once

#include <array>

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/sampling.h"

namespace sluice::cuda {

// The kernel reads its requests from the host's memory and writes its results there: no copies.
class CudaSampler : public Sampler {
 public:
  explicit CudaSampler(Context& context) : context_(context) {}

  void reserve(int vocab_size, int max_outputs) override;
  void submit(Buffer& buffer, const Step& step) override;
  Samples collect() override;

 private:
  // Of one step.
  struct Mailbox {
    PinnedMemory memory;  // doubles as the lists grow
    Samples samples;
    Event done = make_event();
  };

  void lay_out_scratch(BumpAllocator& allocator, Sampling& sampling) const;
  std::span<const TokenCount> count_history(const SamplingMetadata& request);
  Draw make_draw(const Step& step, const LogitsRequest& request, BumpAllocator& lists);

  Context& context_;
  int vocab_size_ = 0;
  std::array<Mailbox, 2> mailboxes_;
  size_t submitted_ = 0;
  size_t collected_ = 0;
  std::vector<int32_t> counts_;  // per token of the vocabulary
  std::vector<TokenCount> history_;
  std::vector<float> returned_logits_;
};

}  // namespace sluice::cuda
