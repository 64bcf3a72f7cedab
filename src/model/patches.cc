#include "model/patches.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sluice {
namespace {

// Where a row or column of patches falls between two of the table's.
struct Between {
  Between(int index, int count, int side) {
    const double place = count > 1 ? 1.0 * index * (side - 1) / (count - 1) : 0;
    low = static_cast<int>(place);
    high = std::min(low + 1, side - 1);
    share = static_cast<float>(place - low);
  }

  float mix(float at_low, float at_high) const { return at_low + share * (at_high - at_low); }

  int low;
  int high;
  float share;
};

}  // namespace

Patches::Patches(const VisionSpec& spec, Image image)
    : spec_(spec),
      image_(std::move(image)),
      rows_(image_.height() / spec.patch_size),
      cols_(image_.width() / spec.patch_size) {}

RotaryPosition Patches::position(int patch) const {
  const int merge = spec_.merge_size;
  const int token = patch / spec_.merged_patches();
  const int within = patch % spec_.merged_patches();
  const int token_cols = cols_ / merge;
  return {0, token / token_cols * merge + within / merge,
          token % token_cols * merge + within % merge};
}

std::vector<float> Patches::pixels(Range patches, int frame) const {
  const std::span<const uint8_t> rgb = image_.frame(frame);
  const int side = spec_.patch_size;
  std::vector<float> values;
  values.reserve(size_t{1} * patches.size * spec_.patch_values());
  for (int patch = patches.first; patch < patches.end(); ++patch) {
    const auto [time, row, col] = position(patch);
    for (int channel = 0; channel < kImageChannels; ++channel) {
      for (int i = 0; i < side * side; ++i) {
        const size_t pixel =
            size_t{1} * (row * side + i / side) * image_.width() + col * side + i % side;
        const float level = static_cast<float>(rgb[pixel * kImageChannels + channel]) / 255;
        values.push_back((level - spec_.mean[channel]) / spec_.deviation[channel]);
      }
    }
  }
  return values;
}

std::vector<float> Patches::position_embeddings(Range patches, std::span<const float> table) const {
  const int side = spec_.table_side;
  const size_t hidden = spec_.hidden_size;
  std::vector<float> values;
  values.reserve(patches.size * hidden);
  for (int patch = patches.first; patch < patches.end(); ++patch) {
    const auto [time, row, col] = position(patch);
    const Between y(row, rows_, side);
    const Between x(col, cols_, side);
    for (size_t i = 0; i < hidden; ++i) {
      const auto along = [&](int table_row) {
        return x.mix(table[(table_row * side + x.low) * hidden + i],
                     table[(table_row * side + x.high) * hidden + i]);
      };
      values.push_back(y.mix(along(y.low), along(y.high)));
    }
  }
  return values;
}

}  // namespace sluice
