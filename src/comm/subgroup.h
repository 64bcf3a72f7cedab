#pragma once

#include "comm/transport.h"

namespace sluice {

// The `size` consecutive ranks that this one is among, numbered from 0. They use the queues of the
// whole, so all must do their sending and receiving in one order.
class Subgroup final : public Transport {
 public:
  Subgroup(Transport& whole, int size)
      : whole_(whole), first_(whole.rank() / size * size), size_(size) {}

  int rank() const override { return whole_.rank() - first_; }
  int size() const override { return size_; }

  std::byte* reserve(int peer, Channel channel) override {
    return whole_.reserve(first_ + peer, channel);
  }
  void send(int peer, Channel channel, size_t bytes) override {
    whole_.send(first_ + peer, channel, bytes);
  }
  std::span<const std::byte> peek(int peer, Channel channel) override {
    return whole_.peek(first_ + peer, channel);
  }
  void release(int peer, Channel channel) override { whole_.release(first_ + peer, channel); }
  void wait_until(FunctionRef<bool()> done) override { whole_.wait_until(done); }
  void fail(std::string_view reason) noexcept override { whole_.fail(reason); }

 private:
  Transport& whole_;
  int first_;
  int size_;
};

}  // namespace sluice
