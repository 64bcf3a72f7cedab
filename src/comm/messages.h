#pragma once

// Control messages of any size. Ranks run the same build, so values travel as they lie in memory.

#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "comm/transport.h"

namespace sluice {

// Each waits for as long as the other rank lives.
void send_bytes(Transport& transport, int peer, std::span<const std::byte> bytes);
void receive_bytes(Transport& transport, int peer, std::vector<std::byte>& bytes);

// Its memory is kept from one message to the next. Arrays are read in place.
class Message {
 public:
  void reserve(size_t bytes) { bytes_.reserve(bytes); }
  void clear() { bytes_.clear(); }

  template <typename T>
  void put(const T& value) {
    put_array(std::span<const T>(&value, 1));
  }
  void put(const std::string& text) { put_array(std::span(text)); }
  void put(const std::optional<std::string>& text) {
    put(text.has_value());
    put(text.value_or(""));
  }
  template <typename T>
  void put_array(std::span<T> values) {
    const std::span<std::remove_const_t<T>> room = room_for<std::remove_const_t<T>>(values.size());
    if (!values.empty()) std::memcpy(room.data(), values.data(), values.size_bytes());
  }
  template <typename T>
  std::span<T> room_for(size_t count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= sizeof(count));
    const size_t start = bytes_.size();
    bytes_.resize(start + entry_bytes<T>(count));
    std::memcpy(&bytes_[start], &count, sizeof(count));
    return {reinterpret_cast<T*>(bytes_.data() + start + sizeof(count)), count};
  }

  template <typename T>
  void take(T& value) {
    value = take_array<T>().front();
  }
  void take(std::string& text) {
    const std::span<const char> letters = take_array<char>();
    text.assign(letters.begin(), letters.end());
  }
  void take(std::optional<std::string>& text) {
    const bool present = take_array<bool>().front();
    take(text.emplace());
    if (!present) text.reset();
  }
  template <typename T>
  std::span<const T> take_array() {
    size_t count = 0;
    std::memcpy(&count, &bytes_.at(taken_), sizeof(count));
    const auto* values = reinterpret_cast<const T*>(bytes_.data() + taken_ + sizeof(count));
    taken_ += entry_bytes<T>(count);
    return {values, count};
  }

  void send(Transport& transport, int peer) const { send_bytes(transport, peer, bytes_); }
  void receive(Transport& transport, int peer) {
    receive_bytes(transport, peer, bytes_);
    taken_ = 0;
  }

 private:
  template <typename T>
  static size_t entry_bytes(size_t count) {
    return (1 + (count * sizeof(T) + sizeof(size_t) - 1) / sizeof(size_t)) * sizeof(size_t);
  }

  std::vector<std::byte> bytes_;
  size_t taken_ = 0;
};

// Every rank's value, in order of rank. All ranks call it together.
template <typename T>
std::vector<T> gather_from_all(Transport& transport, const T& own) {
  std::vector<T> values(transport.size(), own);
  Message message;
  message.put(own);
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer != transport.rank()) message.send(transport, peer);
  }
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == transport.rank()) continue;
    message.receive(transport, peer);
    message.take(values[peer]);
  }
  return values;
}

}  // namespace sluice
