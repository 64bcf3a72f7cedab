#include "spec/model_spec.h"

#include <algorithm>

namespace sluice {

int ModelSpec::count(Mixer mixer) const {
  return static_cast<int>(std::ranges::count(layers, mixer, &LayerSpec::mixer));
}

int ModelSpec::count(FeedForward feed_forward) const {
  return static_cast<int>(std::ranges::count(layers, feed_forward, &LayerSpec::feed_forward));
}

int ModelSpec::ple_layers() const {
  return static_cast<int>(std::ranges::count(layers, true, &LayerSpec::has_ple));
}

std::vector<std::string_view> ModelSpec::optional_ops() const {
  std::vector<std::string_view> ops;
  if (hyper.streams > 0) ops.push_back(kHyperConnectionOp);
  if (attention.indexer.heads > 0) ops.push_back(kIndexerOp);
  if (ple_layers() > 0) ops.push_back(kPleOp);
  if (delta.sigmoid_gate) ops.push_back(kSigmoidGateOp);
  return ops;
}

int ModelSpec::widest_projection() const {
  const int ple_width = ple_layers() > 0 ? hyper.width() + hidden_size : 0;
  return std::max({attention.projected_width(), delta.projected_width(), 2 * dense_width,
                   2 * moe.shared_width, hidden_size, ple_width});
}

int ModelSpec::widest_branch() const {
  return std::max({attention.output_width(), delta.output_width(), dense_width, moe.shared_width,
                   ple.embed_dim});
}

}  // namespace sluice
