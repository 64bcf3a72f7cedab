#include "backend/cpu/all_gather.h"

#include <algorithm>
#include <cstring>

namespace sluice::cpu {
namespace {

// `values` are those of the piece, row after row, from number `first` on.
void place(std::span<const float> values, size_t first, const Piece& piece,
           const CpuBuffer& whole) {
  while (!values.empty()) {
    const size_t col = first % piece.cols.size;
    const size_t count = std::min(values.size(), piece.cols.size - col);
    float* row = whole.row(piece.rows.first + static_cast<int>(first / piece.cols.size));
    std::memcpy(row + piece.cols.first + col, values.data(), count * sizeof(float));
    values = values.subspan(count);
    first += count;
  }
}

}  // namespace

void AllGather::run(const Gather& gather, const CpuBuffer& own, CpuBuffer& whole) {
  whole.cols = gather.cols;
  std::ranges::fill(sent_, 0);
  std::ranges::fill(received_, 0);
  const auto wants = [&](int member) { return member == 0 || !gather.only_to_first; };
  const std::span<const float> values(own.row(0), gather.pieces[rank()].size());
  const auto advance = [&] {
    bool done = true;
    for (int distance = 1; distance < group_.size(); ++distance) {
      const int peer = (rank() + distance) % group_.size();
      if (wants(peer)) done &= send(peer, values);
      if (wants(rank())) done &= receive(peer, gather.pieces[peer], whole);
    }
    return done;
  };
  advance();
  if (wants(rank())) place(values, 0, gather.pieces[rank()], whole);
  group_.wait_until(advance);
}

bool AllGather::send(int peer, std::span<const float> values) {
  for (size_t& sent = sent_[peer]; sent < values.size();) {
    std::byte* message = group_.reserve(peer, Channel::kRows);
    if (message == nullptr) return false;
    const size_t count = std::min(values.size() - sent, kMessageBytes / sizeof(float));
    std::memcpy(message, &values[sent], count * sizeof(float));
    group_.send(peer, Channel::kRows, count * sizeof(float));
    sent += count;
  }
  return true;
}

bool AllGather::receive(int peer, const Piece& piece, const CpuBuffer& whole) {
  for (size_t& received = received_[peer]; received < static_cast<size_t>(piece.size());) {
    const std::span<const std::byte> message = group_.peek(peer, Channel::kRows);
    if (message.empty()) return false;
    const size_t count = message.size() / sizeof(float);
    place({reinterpret_cast<const float*>(message.data()), count}, received, piece, whole);
    group_.release(peer, Channel::kRows);
    received += count;
  }
  return true;
}

}  // namespace sluice::cpu
