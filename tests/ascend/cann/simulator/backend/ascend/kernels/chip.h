#pragma once

// It takes the place of the kernels' own chip.h, on PTO's simulator.

#include <cstring>

#include "backend/ascend/kernels/launches.h"
#include "core/status.h"
#include "simulator/core.h"
#include "simulator/pto.h"

namespace sluice::ascend::kernels {

namespace core = stand_in::core;
using stand_in::Event;

static_assert(PIPE_S == stand_in::kScalar && PIPE_ALL == stand_in::kAllPipes &&
              PIPE_FIX == stand_in::kFix);

inline int cube_cores() { return core::blocks(); }
inline int cube_index() { return core::index() / stand_in::kCoresPerBlock; }
inline int vector_index() { return core::index() - cube_index() - 1; }
inline uint64_t ticks() { return core::ticks(); }

template <pipe_t kFrom, pipe_t kTo>
void raise_flag(int id) {
  core::record({Event::kRaise, 0, kFrom, kTo, static_cast<uint8_t>(id)});
}

template <pipe_t kFrom, pipe_t kTo>
void await_flag(int id) {
  core::record({Event::kAwait, 0, kFrom, kTo, static_cast<uint8_t>(id)});
}

template <pipe_t kPipe>
void barrier() {
  core::record({Event::kBarrier, 0, kPipe});
}

// A tile counts as all the bytes from its first element to its last.
template <typename Operand>
void record_access(Event::Kind kind, uint8_t pipe, Operand& operand) {
  if constexpr (!std::is_arithmetic_v<Operand>) {
    constexpr uint32_t kSize = sizeof(typename Operand::DType);
    Event event = {
        .kind = kind, .core = 0, .pipe = pipe, .address = stand_in::address_of(operand.data())};
    if constexpr (pto::is_tile_data_v<Operand>) {
      const auto unified = stand_in::address_of(pto::NPUMemoryModel::Instance().GetUBBase());
      const bool is_aligned =
          Operand::Loc != pto::TileType::Vec || (event.address - unified) % 32 == 0;
      STAND_IN_EXPECT(kKernelFault, "a tile needs", is_aligned);
      const int rows = operand.GetValidRow();
      const int cols = operand.GetValidCol();
      STAND_IN_EXPECT(kKernelFault, "a tile needs",
                      rows > 0 && rows <= Operand::Rows && cols > 0 && cols <= Operand::Cols);
      event.bytes = (pto::GetTileElementOffset<Operand>(rows - 1, cols - 1) + 1) * kSize;
    } else {
      const int outer = Operand::layout == pto::Layout::ND ? 3 : 4;
      event.rows = operand.GetShape(outer);
      event.bytes = operand.GetShape(7 - outer) * kSize;
      event.stride = operand.GetStride(outer) * kSize;
      core::count(kind == Event::kReads ? core::kLoadedBytes : core::kStoredBytes,
                  int64_t{event.rows} * event.bytes);
    }
    core::record(event);
  }
}

template <pipe_t kPipe, typename Written, typename... Read>
void observe(Written& written, Read&... read) {
  core::record({Event::kInstruction, 0, kPipe});
  (record_access(Event::kReads, kPipe, read), ...);
  record_access(Event::kWrites, kPipe, written);
  if constexpr (kPipe == PIPE_M)
    core::count(core::kProducts, (int64_t{written.GetValidRow()} * ... * read.GetValidCol()));
}

template <typename T>
T* global_pointer(Address address, uint64_t bytes) {
  return reinterpret_cast<T*>(stand_in::device_bytes(address, static_cast<int64_t>(bytes)));
}

using core::refresh;

template <typename T>
T read_global(Address address) {
  T value;
  std::memcpy(&value, core::cached(address, sizeof(T)), sizeof(T));
  return value;
}

inline char* touch_local(Event::Kind kind, uint32_t offset, uint32_t bytes) {
  char* address = pto::NPUMemoryModel::Instance().GetUBBase() + offset;
  core::record({Event::kInstruction, 0, PIPE_S});
  core::record({.kind = kind,
                .core = 0,
                .pipe = PIPE_S,
                .bytes = bytes,
                .address = stand_in::address_of(address)});
  return address;
}

template <typename T>
T read_local(uint32_t offset) {
  T value;
  std::memcpy(&value, touch_local(Event::kReads, offset, sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
void write_local(uint32_t offset, T value) {
  std::memcpy(touch_local(Event::kWrites, offset, sizeof(T)), &value, sizeof(T));
}

inline void notify(Address signal, int32_t value, pto::comm::NotifyOp op) {
  core::notify(signal, [&](int32_t* word) {
    pto::comm::Signal target(word);
    pto::comm::TNOTIFY(target, value, op);
  });
}

inline bool test_signal(Address signal, pto::comm::WaitCmp comparison, int32_t value) {
  return core::test_signal(signal, [&](int32_t* word) {
    pto::comm::Signal source(word);
    return pto::comm::TTEST(source, value, comparison);
  });
}

}  // namespace sluice::ascend::kernels
