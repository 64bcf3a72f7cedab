#pragma once

// What cube and vector cores have in common.

#include "backend/ascend/kernels/chip.h"

namespace sluice::ascend::kernels {

template <typename T>
inline constexpr uint64_t kBytes = sizeof(T);

AICORE inline int lesser(int a, int b) { return a < b ? a : b; }
AICORE inline int blocks_of(int count, int size) { return (count + size - 1) / size; }
AICORE inline int vector_cores() { return 2 * cube_cores(); }

// Rows in global memory, `stride` elements apart.
template <typename T>
struct Matrix {
  AICORE Matrix at(int64_t row, int64_t col = 0) const {
    return {address + (row * stride + col) * kBytes<T>, stride};
  }

  Address address;
  int stride;
};

template <typename T, pto::Layout kLayout = pto::Layout::ND>
AICORE inline auto global_tensor(Matrix<T> matrix, int rows, int cols) {
  constexpr int kAny = pto::DYNAMIC;
  using Shape = pto::Shape<1, 1, 1, kAny, kAny>;
  const int64_t whole = int64_t{rows} * matrix.stride;
  const auto data = global_pointer<T>(matrix.address, (whole - matrix.stride + cols) * kBytes<T>);
  if constexpr (kLayout == pto::Layout::ND) {
    using Stride = pto::Stride<kAny, kAny, kAny, kAny, 1>;
    return pto::GlobalTensor<T, Shape, Stride, kLayout>(data, Shape(rows, cols),
                                                        Stride(whole, whole, whole, matrix.stride));
  } else {  // its transpose
    using Stride = pto::Stride<kAny, kAny, kAny, 1, kAny>;
    return pto::GlobalTensor<T, Shape, Stride, kLayout>(data, Shape(cols, rows),
                                                        Stride(whole, whole, whole, matrix.stride));
  }
}

template <pipe_t kFrom, pipe_t kTo>
AICORE inline void order(int id = 0) {
  raise_flag<kFrom, kTo>(id);
  await_flag<kFrom, kTo>(id);
}

// A buffer that one pipe fills and another empties. Neither holds up the scalar unit, so the next
// fill is under way while later pipes still work on the last.
template <pipe_t kProducer, pipe_t kConsumer>
class Handoff {
 public:
  // `id` must differ between the live handoffs of the same two pipes. PTO itself uses 0.
  AICORE explicit Handoff(int id) : id_(id) { release(); }
  Handoff(const Handoff&) = delete;
  AICORE ~Handoff() { acquire(); }

  AICORE void acquire() const { await_flag<kConsumer, kProducer>(id_); }
  AICORE void publish() const { order<kProducer, kConsumer>(id_); }
  AICORE void release() const { raise_flag<kConsumer, kProducer>(id_); }

 private:
  int id_;
};

// Deals runs of tasks to the cores in turn.
class Turns {
 public:
  AICORE Turns(int core, int cores) : cores_(cores), until_own_(core) {}

  // The first of the next `tasks` that is this core's. Its others follow at steps of `cores`.
  AICORE int first_of(int tasks) {
    const int first = until_own_;
    until_own_ = (until_own_ + cores_ - tasks % cores_) % cores_;
    return first;
  }

 private:
  int cores_;
  int until_own_;
};

// An entry of a table that the host wrote.
template <typename Entry>
AICORE inline Entry read_entry(Address table, int index) {
  const Address address = table + index * kBytes<Entry>;
  refresh(address, sizeof(Entry));
  int32_t words[sizeof(Entry) / 4];
  for (uint64_t word = 0; word < sizeof(Entry) / 4; ++word)
    words[word] = read_global<int32_t>(address + 4 * word);
  return __builtin_bit_cast(Entry, words);
}

}  // namespace sluice::ascend::kernels
