#include "base/sha256.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace sluice {
namespace {

constexpr size_t kShaBlockBytes = 64;

// The constants of FIPS 180-4: the first bits of the fractions of the primes' roots.
template <size_t kCount>
std::array<uint32_t, kCount> root_fractions(double exponent) {
  std::array<uint32_t, kCount> words = {};
  std::vector<int> primes;
  for (int number = 2; primes.size() < kCount; ++number) {
    if (std::ranges::any_of(primes, [&](int prime) { return number % prime == 0; })) continue;
    words[primes.size()] = static_cast<uint32_t>(std::fmod(std::pow(number, exponent), 1) * 0x1p32);
    primes.push_back(number);
  }
  return words;
}

void compress(const std::byte* block, Digest& state) {
  using std::rotr;
  static const auto constants = root_fractions<64>(1.0 / 3);
  std::array<uint32_t, 64> words = {};
  for (size_t i = 0; i < kShaBlockBytes; ++i)
    words[i / 4] = words[i / 4] << 8 | std::to_integer<uint32_t>(block[i]);
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t far = words[i - 15];
    const uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  Digest working = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t chosen = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                            constants[i] + words[i];
    const uint32_t majority =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {chosen + majority, a, b, c, d + chosen, e, f, g};
  }
  std::ranges::transform(state, working, state.begin(), std::plus());
}

}  // namespace

Digest sha256(std::span<const std::byte> bytes) {
  static const Digest initial = root_fractions<8>(0.5);
  Digest state = initial;
  const uint64_t bits = 8 * bytes.size();
  for (; bytes.size() >= kShaBlockBytes; bytes = bytes.subspan(kShaBlockBytes))
    compress(bytes.data(), state);
  std::array<std::byte, 2 * kShaBlockBytes> tail = {};
  *std::ranges::copy(bytes, tail.begin()).out = std::byte{0x80};
  const size_t end = bytes.size() + sizeof(bits) < kShaBlockBytes ? kShaBlockBytes : tail.size();
  for (size_t i = 0; i < sizeof(bits); ++i)
    tail[end - 1 - i] = static_cast<std::byte>(bits >> 8 * i);
  for (size_t first = 0; first < end; first += kShaBlockBytes) compress(&tail[first], state);
  return state;
}

Digest sha256(const Digest& first, std::span<const std::byte> bytes) {
  std::vector<std::byte> both(sizeof(first) + bytes.size());
  std::ranges::copy(bytes, std::ranges::copy(std::as_bytes(std::span(first)), both.begin()).out);
  return sha256(both);
}

}  // namespace sluice
