#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "model/patches.h"
#include "plan/plan.h"

namespace sluice {

// Turns one image at a time into the embeddings of its tokens. The work is cut into chunks of
// patches, so that the decoder can run in between. Each block sweeps the chunks twice: to store
// all keys and values, and then to attend to them. So only those and the residual grow with the
// image.
class VisionTower {
 public:
  // The back end must have been made for the `tower_plan`.
  VisionTower(Backend backend, VisionWeights weights, const VisionPlan& plan);

  // Gives up any earlier image.
  void start(const Image& image);
  // Does one chunk of one sweep. After the last, it returns the embeddings: [tokens, hidden].
  std::optional<std::vector<float>> advance();

 private:
  struct Block {
    Owned<Norm> attention_norm;
    Owned<Linear> qkv, out;
    Owned<Norm> mlp_norm;
    Owned<Linear> up, down;
  };

  Owned<Linear> load_linear(const Weight& weight) { return ops_.load_linear({&weight, 1}); }
  Owned<Norm> load_norm(const Weight& weight) { return ops_.load_norm(weight, kVisionNormEps); }
  void run(Range patches, int stored_keys, Ops::Forward forward);
  void embed(Range patches, Buffer& residual);
  void attend(const ForwardBatch& batch, const Block& block, const Buffer& residual);
  void finish_block(const ForwardBatch& batch, const Block& block, Buffer& residual);
  void merge(Range patches, Buffer& residual);

  Backend backend_;
  Ops& ops_;
  VisionSpec spec_;
  int chunk_patches_;
  std::vector<int32_t> pages_;

  std::array<Owned<Linear>, kPatchFrames> patch_embedding_;
  std::vector<float> position_table_;
  Owned<Attention> attention_;  // it has no weights, so all blocks share it and its pages
  std::vector<Block> blocks_;
  Owned<Norm> merger_norm_;
  Owned<Linear> merger_up_, merger_down_;

  std::vector<Owned<Buffer>> residuals_;  // one for each chunk
  Owned<Buffer> input_, projected_, activated_, output_;

  std::optional<Patches> image_;
  int done_ = 0;  // chunks, over all sweeps
  std::vector<float> embeddings_;
};

}  // namespace sluice
