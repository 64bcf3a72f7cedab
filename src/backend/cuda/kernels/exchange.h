#pragma once

#include "backend/cuda/kernels/gemm.h"

namespace sluice::cuda {

enum class Signal { kRowsSent, kResultsSent };
inline constexpr int kSignals = 2;

// The part of a rank's memory that the other ranks write into.
struct Window {
  uint32_t* signals = nullptr;  // [kSignals, kMaxCudaRanks]: how often each rank has given each
  EncodedRows rows;             // [ranks x the round's rows]
  int* experts = nullptr;   // [ranks x the round's rows, active_experts]: -1 unless it lives here
  Bf16* results = nullptr;  // [this rank's tokens x active_experts] rows
};

struct Ranks {
  int rank = 0;
  int count = 1;
  Window windows[kMaxCudaRanks];
  uint64_t timeout_ns = 0;
  int* silent_rank = nullptr;  // in the host's memory: -1, or one that outlasted the patience
};

// One round of a rank's tokens. Every rank gives each other `round_rows` places.
struct Dispatch {
  EncodedRows in;
  const int* experts = nullptr;  // [tokens, active_experts]
  int active_experts = 0;
  const int* owners = nullptr;  // the rank of each expert
  int first_row = 0;
  int end_row = 0;  // of the tokens that this rank has
  int round_rows = 0;
  bool sends_values = false;
  bool sends_codes = false;
};

// A token crosses once to each other rank that owns any of its experts.
void send_rows(const Gpu& gpu, const Ranks& ranks, const Dispatch& dispatch);

// Copies `count` rows. A null list stands for 0, 1, 2 and so on.
struct RowMove {
  int count = 0;
  int row_bytes = 0;  // a multiple of 4
  const void* from = nullptr;
  const int* from_rows = nullptr;
  void* to = nullptr;
  const int* to_rows = nullptr;
};

void move_rows(const Gpu& gpu, const RowMove& move);

// Tells every rank that all the work queued before it is done.
void give_signal(const Gpu& gpu, const Ranks& ranks, Signal signal);
// Holds the stream until every rank has given the signal as often as this one, or has fallen
// silent.
void await_signal(const Gpu& gpu, const Ranks& ranks, Signal signal);

}  // namespace sluice::cuda
