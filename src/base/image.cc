#include "sluice/image.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// A polynomial at a secret point, modulo a prime. Two inputs of n words collide with a probability
// of at most n / 2^61, however they were chosen.
uint64_t polynomial_hash(uint64_t header, std::span<const uint8_t> bytes) {
  constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
  constexpr size_t kWordBytes = 7;
  static const uint64_t point = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>(1, kPrime - 1)(entropy);
  }();
  uint64_t hash = header;
  for (size_t first = 0; first < bytes.size(); first += kWordBytes) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[first], std::min(kWordBytes, bytes.size() - first));
    const __uint128_t sum = static_cast<__uint128_t>(hash) * point + word;
    hash = (static_cast<uint64_t>(sum & kPrime) + static_cast<uint64_t>(sum >> 61)) % kPrime;
  }
  return hash;
}

}  // namespace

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
  hash_ = polynomial_hash(uint64_t{1} * width << 32 | height, *rgb_);
}

std::span<const uint8_t> Image::frame(int index) const {
  const size_t bytes = size_t{3} * width_ * height_;
  return index == 0 ? std::span(*rgb_).first(bytes) : std::span(*rgb_).last(bytes);
}

}  // namespace sluice
