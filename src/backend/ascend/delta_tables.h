#pragma once

#include <vector>

#include "backend/ascend/context.h"
#include "spec/step.h"

namespace sluice::ascend {

// A layer's slots, and one more: its convolution history stays zero, and its recurrent state takes
// what nobody will read.
inline int spare_slot(const Context& context) { return context.plan().limits.state_slots; }

// How every layer's convolution runs in one step.
struct ConvTables {
  ConvTables(Context& context, const DeltaSpec& spec, const Step& step);

  // vllm-ascend's operator updates one slot a sequence, so it cannot resume from another or save on
  // the way.
  bool by_vendor = false;
  bool decodes = true;  // every sequence adds one token to a state that it has
  Tensor starts, slots, has_state;

  // Otherwise, rows are picked from [each sequence's history | the step's inputs].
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
  // One launch: a few tokens each of neighbouring sequences, or a long run of one.
  struct Run {
    int first_row = 0;
    int rows = 0;
    int chunked_slot = -1;  // of a long run
    Tensor lengths, accepted, slots;
    std::vector<SlotCopy> snapshots;  // taken after it
  };

  RecurrenceTables(Context& context, const DeltaSpec& spec, const Step& step);

  static int slot_count(const Context& context);

  std::vector<SlotCopy> beginnings;
  std::vector<Run> runs;
};

struct DeltaTables {
  DeltaTables(Context& context, const DeltaSpec& spec, const Step& step)
      : conv(context, spec, step), recurrence(context, spec, step) {}

  ConvTables conv;
  RecurrenceTables recurrence;
};

}  // namespace sluice::ascend
