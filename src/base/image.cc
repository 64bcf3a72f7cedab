#include "sluice/image.h"

#include <algorithm>
#include <utility>

#include "base/sha256.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

Image::Image(int width, int height, std::vector<uint8_t> rgb)
    : width_(width),
      height_(height),
      rgb_(std::make_shared<const std::vector<uint8_t>>(std::move(rgb))) {
  constexpr int kLongestSide = 1 << 24;
  const auto has_frames = [&](int64_t frames) {
    return std::ssize(*rgb_) == frames * height * width * 3;
  };
  if (std::min(width, height) < 1 || std::max(width, height) > kLongestSide ||
      (!has_frames(1) && !has_frames(2))) {
    throw RequestError(concat(rgb_->size(), " bytes are not one or two RGB frames of ", width,
                              " x ", height, " pixels"));
  }
  const std::array size = {width, height};
  digest_ = sha256(sha256(std::as_bytes(std::span(*rgb_))), std::as_bytes(std::span(size)));
}

std::span<const uint8_t> Image::frame(int index) const {
  const size_t bytes = size_t{3} * width_ * height_;
  return index == 0 ? std::span(*rgb_).first(bytes) : std::span(*rgb_).last(bytes);
}

}  // namespace sluice
