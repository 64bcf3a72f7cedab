#pragma once

#include <vector>

#include "backend/ascend/gated_delta.h"

namespace sluice::ascend {

// How every layer's convolution runs in one step.
struct ConvTables {
  ConvTables(Context& context, const DeltaSpec& spec, const Step& step);

  // Rows are picked from [each sequence's history | the step's inputs].
  Tensor history;  // where in the slots the first part is
  Tensor taps;     // [rows, conv_width]
  Tensor saved;
  Tensor saved_to;  // [saved, 1]
};

// How every layer's delta rule runs in one step. A sequence works in the slot that it writes last.
struct RecurrenceTables {
  // The recurrent operator takes this many tokens of a sequence, and no more tokens than slots.
  static constexpr int kMaxTokens = 8;
  static constexpr int kZeroState = -1;

  struct SlotCopy {
    int from;  // or kZeroState
    int to;
  };
  // The last is for a CANN whose operators keep no FP32 state. It takes 12 launches a token.
  enum class Way { kRecurrent, kChunked, kElementwise };
  // A few tokens each of neighbouring sequences, for the recurrent operator, or else a run of one.
  struct Run {
    Way way = Way::kRecurrent;
    int first_row = 0;
    int rows = 0;
    int slot = 0;  // of a run of one sequence
    Tensor lengths, slots;
    std::vector<SlotCopy> snapshots;  // taken after it
  };

  RecurrenceTables(Context& context, const DeltaSpec& spec, const Step& step);

  std::vector<SlotCopy> beginnings;
  std::vector<Run> runs;
};

struct DeltaTables : Handle {
  DeltaTables(Context& context, const DeltaSpec& spec, const Step& step)
      : conv(context, spec, step), recurrence(context, spec, step) {}

  ConvTables conv;
  RecurrenceTables recurrence;
};

}  // namespace sluice::ascend
