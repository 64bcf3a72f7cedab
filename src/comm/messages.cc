#include "comm/messages.h"

#include <algorithm>

namespace sluice {
namespace {

// Each piece starts with a byte that says whether more follow.
constexpr size_t kPieceBytes = kMessageBytes - 1;

}  // namespace

void send_bytes(Transport& transport, int peer, std::span<const std::byte> bytes) {
  do {
    std::byte* room = nullptr;
    transport.wait_until(
        [&] { return (room = transport.reserve(peer, Channel::kControl)) != nullptr; });
    const std::span piece = bytes.first(std::min(bytes.size(), kPieceBytes));
    bytes = bytes.subspan(piece.size());
    room[0] = bytes.empty() ? std::byte{0} : std::byte{1};
    std::ranges::copy(piece, room + 1);
    transport.send(peer, Channel::kControl, 1 + piece.size());
  } while (!bytes.empty());
}

void receive_bytes(Transport& transport, int peer, std::vector<std::byte>& bytes) {
  bytes.clear();
  for (bool more = true; more;) {
    std::span<const std::byte> piece;
    transport.wait_until(
        [&] { return !(piece = transport.peek(peer, Channel::kControl)).empty(); });
    more = piece[0] != std::byte{0};
    bytes.insert(bytes.end(), piece.begin() + 1, piece.end());
    transport.release(peer, Channel::kControl);
  }
}

}  // namespace sluice
