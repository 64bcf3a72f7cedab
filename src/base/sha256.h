#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace sluice {

using Digest = std::array<uint32_t, 8>;

Digest sha256(std::span<const std::byte> bytes);

// Of the two, one after the other.
Digest sha256(const Digest& first, std::span<const std::byte> bytes);

}  // namespace sluice
